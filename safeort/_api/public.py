"""The names of the package itself, which imports this module when one of them is first used."""

from safeort._api.environment import Environment
from safeort._api.installing import install, uninstall
from safeort._api.onnxruntime.binding import IOBinding
from safeort._api.onnxruntime.module import (
    freeze_support,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_global_thread_pool_sizes,
)
from safeort._api.onnxruntime.ortvalue import OrtValue
from safeort._api.onnxruntime.port_names import Names
from safeort._api.onnxruntime.runnable import ModelRef
from safeort._api.onnxruntime.session import InferenceSession
from safeort._api.options import LoraAdapter, RunOptions, SessionOptions
from safeort._api.plugins import (
    get_ep_devices,
    register_execution_provider_library,
    unregister_execution_provider_library,
)
from safeort._api.pool import WorkerPool
from safeort._devices.doctor import doctor
from safeort._devices.reports import DeviceReport, devices
from safeort._engine import shutdown
from safeort._engine.events import Event, Stats
from safeort._model.settings import ExecutionMode, ExecutionOrder, GraphOptimizationLevel
from safeort._model.signature import ModelMetadata, NodeArg
from safeort.errors import (
    ClosedError,
    DeadlineError,
    DeviceUnavailableError,
    EnvironmentConflictError,
    FallbackWarning,
    InferenceError,
    InvalidInputError,
    ModelLoadError,
    MovedError,
    OwnershipError,
    SafeOrtError,
    StaleHandleError,
    SwapError,
    UnsupportedError,
    WorkerCrashedError,
)

__all__ = [
    "ClosedError", "DeadlineError", "DeviceReport", "DeviceUnavailableError", "Environment",
    "EnvironmentConflictError", "Event", "ExecutionMode", "ExecutionOrder", "FallbackWarning",
    "GraphOptimizationLevel", "IOBinding", "InferenceError", "InferenceSession",
    "InvalidInputError", "LoraAdapter", "ModelLoadError", "ModelMetadata", "ModelRef", "MovedError",
    "Names", "NodeArg", "OrtValue", "OwnershipError", "RunOptions", "SafeOrtError",
    "SessionOptions", "StaleHandleError", "Stats", "SwapError", "UnsupportedError",
    "WorkerCrashedError", "WorkerPool", "devices", "doctor", "freeze_support",
    "get_available_providers", "get_device", "get_ep_devices", "install",
    "register_execution_provider_library", "set_default_logger_severity",
    "set_global_thread_pool_sizes", "uninstall", "unregister_execution_provider_library",
]  # fmt: skip

# Pickles and tracebacks name the public home of each class, which unlike the private one is fixed.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = "safeort"

shutdown.register()
