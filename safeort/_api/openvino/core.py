"""Core."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeGuard

from safeort import _runtimes
from safeort._api import environment
from safeort._api.keywords import CORE_KEYWORDS, revise
from safeort._api.openvino.base import invalid, runtime_errors, unsupported, with_wording
from safeort._api.openvino.compiled import CompiledModel, open_compiled
from safeort._api.openvino.devices import VIRTUAL, Choice, Devices, is_fake
from safeort._base import arguments, vendors
from safeort._base.control import Control
from safeort._base.raw_errors import also
from safeort._engine.events import Event
from safeort._model.files import in_memory
from safeort._model.files.snapshot import ModelSource, Snapshot
from safeort._model.recipe import Plan, Recipe, Target
from safeort._model.settings import Calls, Settings
from safeort._runtimes import inheritance
from safeort._runtimes.openvino import compiling, core, properties
from safeort.errors import DeviceUnavailableError, ModelLoadError

_QUERY_TIMEOUT = 60.0
_GIVE_A_PATH = "Please provide valid model's path either as a string, bytes or pathlib.Path."
_Config = Mapping[str, object] | None


class Core:
    """OpenVINO's `Core`, which touches no device until that has passed its probe.

    The keywords are `InferenceSession`'s: `isolated`, `workers`, `retries`, `timeout`,
    `load_timeout`, `idle_timeout`, `copy_model`, `verify`, `env`, `name`, `on_event` and
    `on_progress`. They apply to every model that this Core compiles.
    """

    _safeort_defaults: ClassVar[dict[str, Any]] = {}  # from install()

    def __init__(self, xml_config_file: str | os.PathLike[str] = "", **settings: Any) -> None:
        arguments.reject_unknown("Core", settings, CORE_KEYWORDS)
        if os.fspath(xml_config_file):
            raise _no_plugins()
        settings = Core._safeort_defaults | settings
        self._safeort_on_event: Callable[[Event], object] | None = settings.get("on_event")
        arguments.callback("on_event", self._safeort_on_event)
        self._safeort_env = environment.checked(settings.get("env"))
        self._safeort_plan = revise(Plan(), settings)
        self._safeort_calls: Calls = ()
        self._safeort_caches: dict[str | None, str] = {}  # by device, and under None for all
        self._safeort_answers: dict[str, object] = {}
        _runtimes.require("openvino")
        core.warm_up()
        self._safeort_raw = core.raw_core()  # which loads a plugin only when its device is named
        # A mapped model would change, or crash the process, if its file were rewritten.
        self._safeort_raw.set_property({"ENABLE_MMAP": False})

    def __repr__(self) -> str:
        return f"<safeort.Core {'isolated' if self._safeort_plan.isolated else 'in-process'}>"

    # Devices.

    @property
    def available_devices(self) -> list[str]:
        """The devices that work. Each was tried in another process, and the verdict is cached."""
        return self._safeort_devices().available()

    def get_available_devices(self) -> list[str]:
        """The same as `available_devices`."""
        return self.available_devices

    def get_property(self, *arguments: Any, **keywords: Any) -> Any:
        """`get_property(device_name, property, arguments=None)`, or one of the Core's own."""
        given = dict(zip(("device_name", "property", "arguments"), arguments, strict=False))
        given |= {"property" if key == "name" else key: value for key, value in keywords.items()}
        if len(given) == 1 or given.get("device_name") == "":
            return self._safeort_raw.get_property(*arguments, **keywords)
        device, name = _device_name(given.get("device_name")), given.get("property")
        config = dict(given.get("arguments") or {})
        if device.upper() not in VIRTUAL:
            choice = self._safeort_devices().choose(device, config)
            return self._safeort_ask(choice, "get_property", name, config)
        if device.upper() in ("AUTO", "MULTI") and name == "OPTIMIZATION_CAPABILITIES":
            # OpenVINO would ask every driver.
            each = [self.get_property(member, name) for member in self.available_devices]
            return sorted({capability for listed in each for capability in listed})
        return self._safeort_raw.get_property(device.upper(), name, config)

    def set_property(self, *arguments: object, **keywords: object) -> None:
        """`set_property(properties)` or `set_property(device_name, properties)`."""
        given = [keywords.pop("device_name")] if "device_name" in keywords else []
        if not (arguments or keywords):
            raise TypeError("set_property() takes a dict of properties")
        *names, values = *arguments, *given, *keywords.values()
        device = [_device_name(name).upper() for name in names]
        settled = _settled(values)
        self._safeort_record("set_property", *device, settled)
        if "CACHE_DIR" in settled:
            family = device[0].partition(".")[0] if device else None
            self._safeort_caches[family] = settled["CACHE_DIR"]

    def get_versions(self, device_name: str) -> dict[str, Any]:
        """The version of each plugin that `device_name` stands for."""
        if _device_name(device_name).upper() in VIRTUAL:
            return dict(self._safeort_raw.get_versions(device_name.upper()))
        choice, _ = self._safeort_choose(device_name, None)
        return dict(self._safeort_ask(choice, "get_versions"))

    def query_model(
        self, model: object, device_name: str, config: _Config = None
    ) -> dict[str, str]:
        """The operations of `model` that the device supports, each with where it would run."""
        choice, settled = self._safeort_choose(device_name, config)
        return dict(self._safeort_ask(choice, "query_model", settled, model=model))

    # Models.

    def read_model(self, model: object, weights: object = None, config: _Config = None) -> Any:
        """An `openvino.Model`. It is read in this process, and its weights are copied."""
        seen = None
        if weights is None and _is_onnx_or_ir(model):
            seen = _capture(model, Plan(copy_model=False)).snapshot
        try:
            return self._safeort_raw.read_model(model, weights, dict(config or {}))
        except RuntimeError as error:
            if seen is None or seen.problem is None:
                raise
            message = f"The model {seen.label} {seen.problem.text}"
            raise also(ModelLoadError, message, "RuntimeError") from error

    def compile_model(
        self,
        model: object,
        device_name: str | None = None,
        config: _Config = None,
        *,
        weights: bytes | None = None,
    ) -> CompiledModel:
        """Compile a path, or an `openvino.Model` as it stands. The default device is AUTO."""
        choice, settled = self._safeort_choose(device_name, config)
        plan = self._safeort_plan_for("compile_model", choice, settled)
        if weights is None and isinstance(model, bytes) and os.path.isfile(model):
            model = os.fsdecode(model)
        if weights is None and _is_onnx_or_ir(model):
            return self._safeort_open(_capture(model, plan), choice)
        if isinstance(model, str) and weights is not None:  # the text of an IR, and not a path
            model = model.encode()
        try:
            graph: Any = model if in_memory.is_model(model) else self.read_model(model, weights)
        except TypeError as error:
            message = f"compile_model() takes a path or an openvino.Model. {error}"
            message = with_wording(
                message, f"Path: '{model!s:.100}' does not exist. {_GIVE_A_PATH}"
            )
            raise also(ModelLoadError, message, "TypeError", "RuntimeError") from None
        return self._safeort_open(Recipe.capture(graph, plan._replace(copy_model=False)), choice)

    def import_model(
        self, model_stream: object, device_name: str, config: _Config = None
    ) -> CompiledModel:
        """Load what `CompiledModel.export_model` gave: bytes, a `BytesIO` or a `Tensor`."""
        if isinstance(model_stream, io.BytesIO):
            model_stream = model_stream.getvalue()
        elif isinstance(model_stream, vendors.openvino().Tensor):
            model_stream = model_stream.data.tobytes()
        if not isinstance(model_stream, bytes):
            kind = type(model_stream).__name__
            raise TypeError(f"import_model() takes bytes, io.BytesIO or a Tensor, not {kind}")
        choice, settled = self._safeort_choose(device_name, config)
        snapshot = Snapshot.of_ir(model_stream, b"")  # not IR: the plan has it imported
        plan = self._safeort_plan_for("import_model", choice, settled)
        return self._safeort_open(Recipe(snapshot, plan), choice)

    def add_extension(self, *arguments: object, **keywords: object) -> None:
        """Add custom operations. A worker can be given them only as the path of a library."""
        if len(arguments) + len(keywords) != 1:
            raise TypeError("add_extension() takes one extension, or a list of them")
        (extension,) = *arguments, *keywords.values()
        if isinstance(extension, str | bytes | os.PathLike):
            extension = os.fsdecode(extension)
            extension = os.path.abspath(extension) if os.path.exists(extension) else extension
        self._safeort_record("add_extension", extension)

    def unload_plugin(self, device_name: str) -> None:
        """Does nothing: a plugin is unloaded with the last model that uses it."""

    def register_plugin(self, *arguments: object, **keywords: object) -> None:
        """Raises UnsupportedError, as `register_plugins` does."""
        raise _no_plugins()

    def create_context(self, *arguments: object, **keywords: object) -> Any:
        """Raises UnsupportedError, as `get_default_context` does."""
        raise unsupported(
            "safeort has no remote contexts or remote tensors. Name the device and pass ordinary "
            "tensors, or use OpenVINO's own Core for this model."
        )

    register_plugins = register_plugin
    get_default_context = create_context

    # The rest is private. The names are prefixed, because programs subclass Core.

    def _safeort_record(self, method: str, *given: object) -> None:
        call = method, tuple(map(self._safeort_plain, given))
        getattr(self._safeort_raw, method)(*given)  # which checks it, and loads no plugin
        self._safeort_calls = (*(each for each in self._safeort_calls if each != call), call)
        self._safeort_answers = {}

    def _safeort_plain(self, value: object) -> object:
        def refuse(item: object) -> None:
            raise unsupported(
                f"A {type(item).__name__} can't be carried to a worker. Use an in-process Core."
            )

        return properties.plain(value, refuse if self._safeort_plan.isolated else properties.keep)

    def _safeort_devices(self) -> Devices:
        def ask(device: str, name: str) -> Any:
            if device in VIRTUAL:
                return self._safeort_raw.get_property(device, name)
            return self._safeort_ask(Choice("", (device,)), "get_property", name)

        return Devices(ask, self._safeort_plan.load_timeout)

    def _safeort_choose(self, name: object, config: _Config) -> tuple[Choice, dict[str, object]]:
        """The working devices that `name` stands for, and what is left of `config` for them."""
        settled = _settled(config)
        return self._safeort_devices().choose(_device_name(name), settled), settled

    def _safeort_ask(self, choice: Choice, method: str, *given: object, model: Any = None) -> Any:
        """An isolated Core keeps even a healthy driver out of this process."""
        choice = choice._replace(members=tuple("CPU" if is_fake(m) else m for m in choice.members))
        given = (choice.name, *given)
        if choice.driverless or not self._safeort_plan.isolated:
            return getattr(self._safeort_raw, method)(*([] if model is None else [model]), *given)
        if model is not None:
            ir = tuple(blob.read() for blob in in_memory.serialize(model))
            return self._safeort_ask_a_worker(choice, method, given, ir)
        key = repr((method, given))
        if key not in self._safeort_answers:  # a worker takes a second to start
            self._safeort_answers[key] = self._safeort_ask_a_worker(choice, method, given, None)
        return self._safeort_answers[key]

    def _safeort_ask_a_worker(
        self, choice: Choice, method: str, given: object, ir: object
    ) -> object:
        from safeort._workers.host.throwaway import Throwaway

        control = Control(self._safeort_plan.load_timeout or _QUERY_TIMEOUT, "load")
        question = self._safeort_calls, method, self._safeort_plain(given), ir
        with (
            runtime_errors(),
            Throwaway(
                Target(choice.route()[0], "openvino"), inheritance.capture(), control
            ) as worker,
        ):
            reply: Any = worker.ask(compiling.query, *question)
        answer, failure = reply
        if failure is not None:
            raise invalid(f"{method}() failed on {choice.name}: {failure}")
        return properties.native(answer)

    def _safeort_plan_for(self, method: str, choice: Choice, config: dict[str, object]) -> Plan:
        scopes = choice.virtual, compiling.hardware(choice.members[0]).partition(".")[0], None
        folder = next(
            (self._safeort_caches[scope] for scope in scopes if scope in self._safeort_caches), ""
        )
        call = method, (choice.virtual, choice.members, self._safeort_plain(config), folder)
        return self._safeort_plan._replace(
            options=Settings(calls=(*self._safeort_calls, call)), devices=choice.route()
        )

    def _safeort_open(self, recipe: Recipe, choice: Choice) -> CompiledModel:
        with runtime_errors():
            slot = environment.new_slot(self._safeort_env, self._safeort_on_event)
            slot.open(recipe)
        compiled = open_compiled(slot)
        for reason in choice.left_out:
            slot.emit("fell_back", also(DeviceUnavailableError, reason, "RuntimeError"))
        return compiled


def compile_model(
    model: object, device_name: str | None = "AUTO", config: _Config = None, **settings: Any
) -> CompiledModel:
    """`Core(**settings).compile_model(model, device_name, config)`."""
    return Core(**settings).compile_model(model, device_name, config)


def _device_name(name: object) -> str:
    return "" if name is None else arguments.text("device_name", name)


def _settled(config: object) -> dict[str, Any]:
    """Properties as a new dict, which means the same in any working directory."""
    if isinstance(config, tuple):  # as `properties.cache_dir("folder")` returns
        config = dict([config])
    if not isinstance(config, Mapping | None):
        raise TypeError(f"Properties must be a dict, not {config!r:.100}")
    boxed = vendors.openvino().OVAny
    found = {str(k): v.value if isinstance(v, boxed) else v for k, v in (config or {}).items()}
    if found.get("CACHE_DIR"):
        found["CACHE_DIR"] = os.path.abspath(found["CACHE_DIR"])
    return found


def _is_onnx_or_ir(model: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(model, str | os.PathLike) and os.fsdecode(model).lower().endswith(
        (".onnx", ".xml")
    )


def _capture(path: ModelSource, plan: Plan) -> Recipe:
    with runtime_errors():
        return Recipe.capture(path, plan)


def _no_plugins() -> Exception:
    return unsupported(
        "safeort can probe only the plugins that come with OpenVINO, so it can't register others. "
        "Use OpenVINO's own Core for that device."
    )
