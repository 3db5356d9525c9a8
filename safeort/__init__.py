"""ONNX Runtime and OpenVINO sessions that can't take your application down.

    with safeort.InferenceSession("model.onnx", isolated=True) as session:
        outputs = session.run(None, {"x": x})

Importing safeort imports no runtime and starts no thread. Most of safeort itself is imported only
when it is first used.
"""

import os as _os
import sys as _sys
import typing as _typing

from safeort import errors as errors
from safeort._base import VERSION as _VERSION
from safeort._base import exits as _exits

__version__ = _VERSION

if _typing.TYPE_CHECKING:  # which must not see `__getattr__`, or it would accept any name
    from safeort import openvino as openvino
    from safeort import testing as testing
    from safeort._api.onnxruntime.forwarded import *  # noqa: F403
    from safeort._api.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module 'safeort' has no attribute {name!r}")
        # These are statements, and not calls of importlib, so that Nuitka can follow them.
        from safeort._api import public
        from safeort._api.onnxruntime import module

        for each in ("__all__", *public.__all__):
            globals().setdefault(each, getattr(public, each))
        if name == "openvino":
            import safeort.openvino
        elif name == "testing":
            import safeort.testing  # noqa: F401
        return globals()[name] if name in globals() else module.forward(name)

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})

    def _finish_importing() -> None:
        """A child that was forked halfway through another thread's import would wait for ever."""
        if "safeort._api" in _sys.modules:
            import safeort._api.public  # noqa: F401

    if hasattr(_os, "register_at_fork"):
        _os.register_at_fork(before=_finish_importing)


_exits.register()
