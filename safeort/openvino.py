"""OpenVINO's own API, made safe: `import safeort.openvino as ov`.

The five names below are safeort's. Every other one, such as `Model`, `Tensor`, `opset13` or
`preprocess`, is OpenVINO's own.
"""

from typing import Any as _Any

from safeort._api import public as _public  # noqa: F401 - which sets the package up
from safeort._api.openvino.compiled import CompiledModel
from safeort._api.openvino.core import Core, compile_model
from safeort._api.openvino.queue import AsyncInferQueue
from safeort._api.openvino.request import InferRequest
from safeort._base import vendors as _vendors

_OURS = ["AsyncInferQueue", "CompiledModel", "Core", "InferRequest", "compile_model"]
__all__ = ["AsyncInferQueue", "CompiledModel", "Core", "InferRequest", "compile_model"]
__all__ += [_name for _name in dir(_vendors.openvino()) if _name[0] != "_" and _name not in _OURS]

for _name in _OURS:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> _Any:
    if name.startswith("_") and name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_vendors.openvino(), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in dir(_vendors.openvino()) if name[0] != "_")})
