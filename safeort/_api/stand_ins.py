"""Values that were pickled after `install()` name their classes here, so this path must stay."""

from safeort._api.onnxruntime.drop_ins import ModelMetadata, NodeArg, OrtValue

__all__ = ["ModelMetadata", "NodeArg", "OrtValue"]
