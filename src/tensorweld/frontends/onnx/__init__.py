"""The ONNX front end."""

from tensorweld.frontends.onnx.model import OnnxModel, read_model

__all__ = ["OnnxModel", "read_model"]
