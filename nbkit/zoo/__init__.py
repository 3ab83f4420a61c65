"""Models that need no download."""

from nbkit.zoo._attnres import attnres, example
from nbkit.zoo._config import AttnResConfig

__all__ = ["AttnResConfig", "attnres", "example"]
