"""Exporting a model to ONNX or TensorRT in a chosen precision, with a measured preview first."""

from nbkit.export._config import OnnxConfig, TensorRTConfig
from nbkit.export._layers import Layer
from nbkit.export._pipeline import preview, save
from nbkit.export._preview import Preview

__all__ = ["Layer", "OnnxConfig", "Preview", "TensorRTConfig", "preview", "save"]
