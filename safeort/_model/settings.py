"""Session, run and process settings, frozen."""

import json
import os
from enum import IntEnum
from typing import Any, NamedTuple

from safeort._base import sync

Calls = tuple[tuple[str, tuple[Any, ...]], ...]  # methods, each with its arguments


class _Enum(IntEnum):
    def __eq__(self, other: object) -> bool:
        """Equal to onnxruntime's member of the same name too."""
        if type(other).__name__ == type(self).__name__:
            return self.name == getattr(other, "name", None)
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class GraphOptimizationLevel(_Enum):
    """How far a model is optimized as it loads. Each level includes those below it."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Enum):
    """Whether a model's operators run one after another or in parallel."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Enum):
    """How the order of a model's operators is chosen."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


SESSION_DEFAULTS: dict[str, object] = {
    "enable_cpu_mem_arena": True,
    "enable_mem_pattern": True,
    "enable_mem_reuse": True,
    "enable_profiling": False,
    "execution_mode": ExecutionMode.ORT_SEQUENTIAL,
    "execution_order": ExecutionOrder.DEFAULT,
    "graph_optimization_level": GraphOptimizationLevel.ORT_ENABLE_ALL,
    "inter_op_num_threads": 0,
    "intra_op_num_threads": 0,
    "log_severity_level": -1,
    "log_verbosity_level": 0,
    "logid": "",
    "optimized_model_filepath": "",
    "profile_file_prefix": "onnxruntime_profile_",
    "use_deterministic_compute": False,
    "use_per_session_threads": True,
}
RUN_DEFAULTS: dict[str, object] = {
    "log_severity_level": -1,
    "log_verbosity_level": 0,
    "logid": "",
    "only_execute_path_to_fetches": False,
}

# Calls on the options that choose providers, in place of `providers=`.
PROVIDER_CALLS = ("add_provider", "add_provider_for_devices", "set_provider_selection_policy")
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
WRITE_CONTEXT = "ep.context_enable"
CONTEXT_PATH = "ep.context_file_path"
_CARRIED = (
    "enable_profiling",
    "execution_mode",
    "graph_optimization_level",
    "inter_op_num_threads",
    "intra_op_num_threads",
)


class Settings(NamedTuple):
    """A copy of a SessionOptions or RunOptions. Treat the dicts as read-only."""

    values: dict[str, Any] = {}  # noqa: RUF012 - attributes; enums as plain ints
    entries: dict[str, str] = {}  # noqa: RUF012 - config entries
    calls: Calls = ()  # other methods, to replay in order
    raw: Any = None  # the caller's raw onnxruntime options, which can't be read back in full

    def arguments(self, method: str) -> list[tuple[Any, ...]]:
        return [arguments for name, arguments in self.calls if name == method]

    def may_pick_any_provider(self) -> bool:
        """Whether these session options choose providers in a way that can't be read from them."""
        return by_policy(self.calls) or (self.raw is not None and self.raw.has_providers())


def by_policy(calls: Calls) -> bool:
    """Whether these calls leave the choice of providers to a selection policy."""
    return any("selection_policy" in method for method, _ in calls)


def takes_options_from_models() -> bool:
    return os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"


def carried_by(metadata: dict[str, Any]) -> Settings:
    """The options in a model's metadata, which onnxruntime then uses in place of the caller's."""
    try:
        given = json.loads(metadata["custom_metadata_map"]["ort_config"])["session_options"]
        return Settings({name: int(given[name]) for name in _CARRIED if name in given})
    except (KeyError, ValueError, TypeError):
        return Settings()


class ProcessSettings(NamedTuple):
    """The one environment. Workers get a copy."""

    log_severity_level: int | None = None
    threads: int | None = None
    plugins: tuple[tuple[str, str], ...] = ()  # provider libraries: name and path
    # Filled in for workers only: the vendors' libraries that the host has loaded, by path, and on
    # Windows the folders that it has added to its search for DLLs.
    libraries: tuple[str, ...] = ()
    library_folders: tuple[str, ...] = ()


class Environment:
    """The settings in force in this process."""

    settings = ProcessSettings()
    used = False  # a session has been made, so `threads` can no longer change
    providers_of: dict[str, list[str]] = {}  # noqa: RUF012 - what each plugin offers, by its name
    lock = sync.Lock()


sync.after_fork(lambda: setattr(Environment, "lock", sync.Lock()))
