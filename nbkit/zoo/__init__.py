"""A model and data that need no download."""

from nbkit.zoo._attnres import attnres, example
from nbkit.zoo._config import AttnResConfig
from nbkit.zoo._depth import DepthMap, depth_map
from nbkit.zoo._generate import generate
from nbkit.zoo._text import TextData, text_data

__all__ = ["AttnResConfig", "DepthMap", "TextData", "attnres", "depth_map", "example", "generate", "text_data"]
