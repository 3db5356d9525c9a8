"""The runtimes, behind one protocol. No other package touches a vendor's session."""

from __future__ import annotations

import sys
from typing import cast

from safeort._base import vendors
from safeort._base.control import Control
from safeort._model.recipe import Recipe, Target
from safeort._runtimes.flawed import Flawed
from safeort._runtimes.protocol import Backend
from safeort.errors import DeviceUnavailableError


def require(runtime: str) -> None:
    """Import a runtime, or say why that can't be done."""
    try:
        vendors.openvino() if runtime == "openvino" else vendors.onnxruntime()
    except ImportError as error:
        if vendors.location(runtime) is None:
            raise DeviceUnavailableError(vendors.INSTALL_HINTS[runtime]) from None
        raise DeviceUnavailableError(f"{runtime} can't be imported: {error}") from error


def load(recipe: Recipe, target: Target, control: Control) -> Backend:
    """Load a model in this process."""
    require(target.runtime)
    if target.runtime == "openvino":
        from safeort._runtimes.openvino.loading import load as load_there
    else:
        from safeort._runtimes.onnxruntime.loading import load as load_there
    backend = load_there(recipe, target, control)
    if target.fake and any(target.fake):
        return cast(Backend, Flawed(backend, target.fake))
    return backend


def lost_to_fork(runtime: str) -> bool:
    """Whether a load here would wait for OpenVINO's threads, which stayed in the parent."""
    threads = getattr(sys.modules.get(f"{__name__}.openvino.core"), "Threads", None)
    return runtime == "openvino" and threads is not None and bool(threads.lost)
