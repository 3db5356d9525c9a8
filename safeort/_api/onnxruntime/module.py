"""onnxruntime's module-level names, for `import safeort as ort`."""

from __future__ import annotations

import os
import sys

from safeort import _runtimes
from safeort._api import environment
from safeort._api.onnxruntime import forwarded
from safeort._base import arguments, vendors
from safeort._devices import names, screening
from safeort._model.recipe import CPU_PROVIDER
from safeort._model.settings import Environment
from safeort._runtimes import inheritance
from safeort._system import native

FORWARDED = frozenset(forwarded.__all__)


def forward(name: str) -> object:
    if name not in FORWARDED:
        raise AttributeError(f"module 'safeort' has no attribute {name!r}")
    try:
        return getattr(vendors.onnxruntime(), name)
    except ImportError:
        hint = vendors.INSTALL_HINTS["onnxruntime"]
        raise AttributeError(f"safeort.{name} comes from onnxruntime, but {hint}") from None


def get_available_providers() -> list[str]:
    """The providers built into onnxruntime; without it, the CPU, which OpenVINO then serves."""
    if not vendors.installed("onnxruntime"):
        return [CPU_PROVIDER]
    _runtimes.require("onnxruntime")
    fakes = [target for name in screening.declared_fake for target in names.targets(name, {})]
    faked = [name for target in fakes for name, _ in target.providers if name != "winml"]
    real = vendors.onnxruntime_core().get_available_providers() + inheritance.registered_providers()
    return list(dict.fromkeys(faked + real))


def get_device() -> str:
    """The kind of device that onnxruntime was built for."""
    return str(vendors.onnxruntime().get_device()) if vendors.installed("onnxruntime") else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Set onnxruntime's log level, here and in the workers that start from now on."""
    level = arguments.integer("severity", severity, 0, 4)
    with Environment.lock:
        Environment.settings = Environment.settings._replace(log_severity_level=level)
    if "onnxruntime" in sys.modules:
        vendors.onnxruntime_core().set_default_logger_severity(level)


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """The same as `Environment(threads=intra_op_num_threads)`, where 0 means every core."""
    environment.configure(None, intra_op_num_threads or native.usable_cores())


def freeze_support() -> None:
    """Call this first in a frozen application's main script. Elsewhere it does nothing.

    A frozen application's workers are copies of itself. In one of those, this never returns.
    """
    from safeort._workers import interpreter, launch

    if launch.MARKER in os.environ and interpreter.frozen():
        from safeort._workers.worker.server import main

        main()
