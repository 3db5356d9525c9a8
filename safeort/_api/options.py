"""SessionOptions and RunOptions: onnxruntime's shapes, recorded as plain data."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Self,
    SupportsIndex,
    TypeVar,
    cast,
    overload,
)

import numpy as np

from safeort._api.handle import Handle
from safeort._base import arguments, vendors
from safeort._base.control import Switch
from safeort._base.raw_errors import also
from safeort._engine.lease import Ending
from safeort._model import stored, values
from safeort._model.settings import (
    PROVIDER_CALLS,
    RUN_DEFAULTS,
    SESSION_DEFAULTS,
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    Settings,
)
from safeort._model.values import Adapter, Array, Holder, Packed
from safeort._runtimes import locality
from safeort.errors import InvalidInputError, ModelLoadError, UnsupportedError

T = TypeVar("T")
Given = TypeVar("Given")

_RANGES = {"log_severity_level": (-1, 4), "log_verbosity_level": (0, 2**31 - 1)}
_THREADS = (-1, 4096)  # onnxruntime reads anything below 1 as "choose for me"


class Record:
    """`settings` is replaced on each change, never edited, so taking a copy costs nothing."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ending: Ending | None = None
        self.switch = Switch()  # `terminate`, or the load cancellation flag

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None:
        self.ending = self.ending or ending
        self.settings = Settings()


class _Attribute(Generic[T, Given]):
    """One of onnxruntime's settings. A value of the wrong type or range is refused at once."""

    def __set_name__(self, owner: type[_Options], name: str) -> None:
        self._name = name
        self._default = owner._safeort_defaults[name]

    @overload
    def __get__(self, options: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, options: _Options, owner: type | None = None) -> T: ...
    def __get__(self, options: _Options | None, owner: type | None = None) -> object:
        if options is None:
            return self
        value = options._safeort_live().settings.values.get(self._name, self._default)
        return type(self._default)(value)

    def __set__(self, options: _Options, value: Given) -> None:
        options._safeort_set(self._name, self._plain(value))

    def _plain(self, value: Any) -> object:
        name, default = self._name, self._default
        if isinstance(default, IntEnum):
            kind = type(default)
            foreign = hasattr(type(value), "__members__") and type(value).__name__ != kind.__name__
            if foreign or not hasattr(value, "__index__") or int(value) not in list(kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")
            return int(value)
        if isinstance(default, bool):
            return arguments.flag(name, value)
        if isinstance(default, int):
            return arguments.integer(name, value, *_RANGES.get(name, _THREADS))
        return arguments.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


_Flag = _Attribute[bool, int | np.bool_]
_Number = _Attribute[int, SupportsIndex]
_Text = _Attribute[str, str | os.PathLike[str]]


class _Options(Handle[Record]):
    _safeort_defaults: ClassVar[dict[str, Any]]

    def __init__(self) -> None:
        self._safeort_own(Record(Settings()))

    if not TYPE_CHECKING:  # a type checker that saw __setattr__ would accept any name

        def __setattr__(self, name: str, value: object) -> None:
            cls = type(self)
            if not hasattr(cls, name) and cls.__module__.partition(".")[0] == "safeort":
                known = [n for n in dir(cls) if not n.startswith("_")]
                hint = arguments.suggest(name, known)
                raise AttributeError(f"{self._safeort_noun} has no attribute {name!r}.{hint}")
            super().__setattr__(name, value)

    # Every change goes through one of these three, which install()'s subclasses extend.

    def _safeort_set(self, name: str, value: object) -> None:
        record = self._safeort_live()
        record.settings = record.settings._replace(values=record.settings.values | {name: value})

    def _safeort_enter(self, key: str, value: str) -> None:
        record = self._safeort_live()
        if not 0 < len(key := arguments.text("A config entry's key", key)) <= 1024:
            message = "A config entry's key must have from 1 to 1024 characters."
            raise also(InvalidInputError, message, "RuntimeError")
        entry = {key: arguments.text("A config entry's value", value)}
        record.settings = record.settings._replace(entries=record.settings.entries | entry)

    def _safeort_call(self, method: str, *given: object) -> None:
        record = self._safeort_live()
        record.settings = record.settings._replace(calls=(*record.settings.calls, (method, given)))

    def _safeort_entry(self, key: str) -> str:
        entries = self._safeort_live().settings.entries
        if key not in entries:
            message = f"{self._safeort_noun} does not have configuration with key: {key}"
            raise also(InvalidInputError, message, "RuntimeError")
        return entries[key]

    def _safeort_fill(self, settings: Settings, *, quiet: bool) -> Self:
        self._safeort_own(Record(Settings(raw=settings.raw)), quiet=quiet)
        for name, value in settings.values.items():
            self._safeort_set(name, value)
        for key, value in settings.entries.items():
            self._safeort_enter(key, value)
        for method, given in settings.calls:
            self._safeort_call(method, *given)
        return self

    def _safeort_describe(self, resource: Record) -> str:
        settings = resource.settings
        parts = [f"{name}={getattr(self, name)!r}" for name in settings.values]
        parts += [f"{key}={value!r}" for key, value in settings.entries.items()]
        return " ".join(parts + [f"{method}(...)" for method, _ in settings.calls]) or "defaults"

    def __copy__(self) -> Self:
        return self._safeort_blank()._safeort_fill(self._safeort_live().settings, quiet=False)

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        settings = self._safeort_live().settings
        if settings.arguments("add_active_adapter"):
            raise UnsupportedError(
                "RunOptions with adapters can't be pickled. Add them afterwards."
            )
        return {"version": stored.VERSION, "settings": stored.dump_settings(settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._safeort_fill(stored.load_settings(stored.check(state)["settings"]), quiet=True)


class SessionOptions(_Options):
    """onnxruntime's SessionOptions. A session copies them, so they can be reused or closed."""

    _safeort_noun = "SessionOptions"
    _safeort_defaults = SESSION_DEFAULTS

    enable_cpu_mem_arena = _Flag()
    """Whether CPU memory is kept between runs for reuse. True by default."""
    enable_mem_pattern = _Flag()
    """Whether one run's allocations are planned from the last run's. True by default."""
    enable_mem_reuse = _Flag()
    """Whether intermediate tensors may share memory. True by default."""
    enable_profiling = _Flag()
    """Whether to record a profile, which `session.end_profiling()` writes."""
    execution_mode = _Attribute[ExecutionMode, SupportsIndex]()
    """Whether operators run one after another, which is the default, or in parallel."""
    execution_order = _Attribute[ExecutionOrder, SupportsIndex]()
    """How the order of the operators is chosen."""
    graph_optimization_level = _Attribute[GraphOptimizationLevel, SupportsIndex]()
    """How far the model is optimized as it loads. By default, fully."""
    inter_op_num_threads = _Number()
    """How many operators may run at once in parallel mode. 0 lets the runtime choose."""
    intra_op_num_threads = _Number()
    """How many threads work on one operator. 0 lets the runtime choose."""
    log_severity_level = _Number()
    """The least that is logged, from 0 (verbose) to 4 (fatal). -1 follows the environment."""
    log_verbosity_level = _Number()
    """How much detail a debug build of onnxruntime logs at severity 0."""
    logid = _Text()
    """What onnxruntime's log calls the session."""
    optimized_model_filepath = _Text()
    """Where to save the optimized model. Nothing is saved if this is empty."""
    profile_file_prefix = _Text()
    """The start of the profile's path. The time is added to it."""
    use_deterministic_compute = _Flag()
    """Whether to prefer kernels that give the same numbers on every run."""
    use_per_session_threads = _Flag()
    """Whether the session has threads of its own, or shares the environment's."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set a config entry. `openvino.NAME` and `openvino.GPU.NAME` are OpenVINO properties."""
        self._safeort_enter(key, value)

    def get_session_config_entry(self, key: str) -> str:
        """Return a config entry. Raises InvalidInputError if it has not been set."""
        return self._safeort_entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix the size of every input dimension that has this name, such as "batch"."""
        self._safeort_call("add_free_dimension_override_by_name", *_dimension(name, size))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix the size of every input dimension with this denotation, such as "DATA_BATCH"."""
        given = _dimension(denotation, size)
        self._safeort_call("add_free_dimension_override_by_denotation", *given)

    def add_initializer(self, name: str, value: object) -> None:
        """Replace an initializer. The value is copied, once for all sessions."""
        self._safeort_call("add_initializer", arguments.text("name", name), _initializer(value))

    def add_external_initializers(self, names: Sequence[str], values: Sequence[object]) -> None:
        """Supply weights that the model expects in another file. The values are copied."""
        pairs = list(zip(names, values, strict=True))
        given = [arguments.text("name", n) for n, _ in pairs], [_initializer(v) for _, v in pairs]
        self._safeort_call("add_external_initializers", *given)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Supply the content of the model's weights files, by file name. It is copied."""
        contents = [
            bytes(view := memoryview(buffer))[: arguments.integer("length", n, 0, view.nbytes)]
            for _, buffer, n in zip(names, buffers, lengths, strict=True)
        ]
        given = [os.fspath(name) for name in names], contents
        self._safeort_call("add_external_initializers_from_files_in_memory", *given)

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """The library is loaded with each session, in the process that runs it."""
        path = os.fspath(path)
        if os.path.exists(path):
            path = os.path.abspath(path)
        elif os.path.dirname(path):  # a bare name is for the system's loader to find
            message = f'The custom-op library "{path}" does not exist. Check the path.'
            raise also(ModelLoadError, message, "Fail")
        self._safeort_call("register_custom_ops_library", path)

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        """Add a provider by its full name. Providers are tried in the order of adding."""
        self._safeort_call("add_provider", arguments.text("name", name), _strings(options))

    def add_provider_for_devices(
        self, devices: Sequence[object], options: Mapping[str, str]
    ) -> None:
        """Add the provider of these devices, which come from `get_ep_devices()`."""
        from safeort._runtimes.onnxruntime.providers import describe_device

        if not devices or not all(vendors.is_raw(device, "OrtEpDevice") for device in devices):
            raise TypeError("devices must be a list of one or more results of get_ep_devices()")
        described = [describe_device(cast(Any, device)) for device in devices]
        self._safeort_call("add_provider_for_devices", described, _strings(options))

    def set_provider_selection_policy(self, policy: object) -> None:
        """Let onnxruntime choose providers by an `OrtExecutionProviderDevicePolicy`."""
        self._safeort_call(
            "set_provider_selection_policy", arguments.integer("policy", policy, 0, 99)
        )

    def set_provider_selection_policy_delegate(self, delegate: Callable[..., object]) -> None:
        """Let a function of yours choose among the devices. For in-process sessions only."""
        self._safeort_call("set_provider_selection_policy_delegate", delegate)

    def has_providers(self) -> bool:
        """Whether a provider, or a policy for choosing one, has been added to these options."""
        calls = self._safeort_live().settings.calls
        return any(method.removesuffix("_delegate") in PROVIDER_CALLS for method, _ in calls)

    def set_ep_context_data_read_func(
        self, read_func: Callable[..., object], max_data_size: int
    ) -> None:
        """Let a function of yours read a compiled model's data. For in-process sessions only."""
        self._safeort_call("set_ep_context_data_read_func", read_func, max_data_size)

    def clear_ep_context_data_read_func(self) -> None:
        """Undo `set_ep_context_data_read_func`."""
        record = self._safeort_live()
        calls = [c for c in record.settings.calls if c[0] != "set_ep_context_data_read_func"]
        record.settings = record.settings._replace(calls=tuple(calls))

    def set_load_cancellation_flag(self, value: bool) -> None:
        """Cancel the constructors that are loading with these options, from another thread."""
        self._safeort_live().switch.set(arguments.flag("value", value))


class RunOptions(_Options):
    """onnxruntime's RunOptions. Each run takes a copy, and goes on following `terminate`."""

    _safeort_noun = "RunOptions"
    _safeort_defaults = RUN_DEFAULTS

    log_severity_level = _Number()
    """The least that the run logs, from 0 (verbose) to 4 (fatal). -1 follows the session."""
    log_verbosity_level = _Number()
    """How much detail a debug build of onnxruntime logs at severity 0."""
    logid = _Text()
    """What onnxruntime's log calls the run."""
    only_execute_path_to_fetches = _Flag()
    """Whether to skip the operators that the requested outputs don't need."""

    @property
    def terminate(self) -> bool:
        """Set it to stop every run that uses these options; clear it to use them again."""
        return self._safeort_live().switch.on

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._safeort_terminate(arguments.flag("terminate", value))

    def _safeort_terminate(self, on: bool) -> None:
        self._safeort_live().switch.set(on)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Set one of onnxruntime's config entries for a run."""
        self._safeort_enter(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """Return a config entry. Raises InvalidInputError if it has not been set."""
        return self._safeort_entry(key)

    def add_active_adapter(self, adapter: LoraAdapter) -> None:
        """Apply a loaded LoRA adapter to the runs that use these options."""
        held = adapter._safeort_adapter if isinstance(adapter, LoraAdapter) else adapter
        if not isinstance(held, Adapter) and not vendors.is_raw(held, "LoraAdapter"):
            raise TypeError("add_active_adapter() needs a LoraAdapter on which Load() was called")
        self._safeort_call("add_active_adapter", held)


class LoraAdapter:
    """onnxruntime's LoraAdapter. It keeps a copy of the file, so that it can reach a worker."""

    _safeort_adapter: Adapter | None = None

    def Load(self, path: str | os.PathLike[str]) -> None:  # noqa: N802 - onnxruntime's spelling
        """Read the adapter from a file. Raises ModelLoadError if the file is not one."""
        try:
            with open(path, "rb") as file:
                data = file.read()
        except OSError as error:
            message = f'The adapter "{os.fspath(path)}" can\'t be read: {error}'
            raise also(ModelLoadError, message, "RuntimeError") from error
        if data[4:8] != b"TORT":
            message = f'"{os.fspath(path)}" is not a LoRA adapter. Export one with AdapterFormat.'
            raise also(ModelLoadError, message, "RuntimeError")
        self._safeort_adapter = Adapter(data)


def _dimension(name: object, size: object) -> tuple[str, int]:
    return arguments.text("name", name), arguments.integer("size", size, 0, 2**63 - 1)


def _strings(options: Mapping[str, str]) -> dict[str, str]:
    return {str(key): str(value) for key, value in options.items()}


def _initializer(value: object) -> Array | Packed:
    if isinstance(value, Holder):
        value = value._safeort_content
    elif vendors.is_raw(value, "OrtValue"):
        value = values.content_of(value)
    value = locality.localize("An initializer", value, locality.Reach())  # any device may load it
    if isinstance(value, np.ndarray):
        return np.array(value, value.dtype.newbyteorder("="), order="C")
    if isinstance(value, Packed):
        return value._replace(data=value.data.copy())
    raise TypeError(f"An initializer is an OrtValue or an array, not {type(value).__name__}")
