"""Losses and their gradients as ONNX functions of standard operators."""

from dloss.extras import require

require("onnx", "onnx", "onnx_ir", "onnxruntime")

from dloss.onnx.bridge import Functions, functions
from dloss.onnx.expansion import UnsupportedOperators, expand

__all__ = ["Functions", "UnsupportedOperators", "expand", "functions"]
