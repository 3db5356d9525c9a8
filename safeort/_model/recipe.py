"""Everything needed to load a model again: for a swap, a restart, a fork or a pickle."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from safeort._base import callers
from safeort._model.files import in_memory
from safeort._model.files import snapshot as snapshots
from safeort._model.files.snapshot import ModelSource, Snapshot, Stamp
from safeort._model.files.sources import Places, working_folder
from safeort._model.providers import CPU_PROVIDER as CPU_PROVIDER
from safeort._model.providers import DRIVERLESS as DRIVERLESS
from safeort._model.providers import device_name as device_name
from safeort._model.providers import is_address, traits
from safeort._model.providers import short_name as short_name
from safeort._model.settings import (
    CONTEXT_PATH,
    WEIGHTS_FOLDER,
    Calls,
    Settings,
    by_policy,
    takes_options_from_models,
)
from safeort.errors import UnsupportedError

Providers = tuple[tuple[str, dict[str, str]], ...]
Verify = bool | float | Callable[[list[Any], list[Any]], object]

# Calls that change a loaded session, and so must be made again whenever it is loaded again.
SETUP_CALLS = ("set_ep_dynamic_options", "set_tuning_results", "set_property")


class PoolSettings(NamedTuple):
    size: int = 1
    variables: tuple[tuple[str, str], ...] = ()
    initializer: bytes | None = None  # pickled
    low: bool = False  # its priority
    max_memory: int | None = None
    dump_dir: str | None = None


class Plan(NamedTuple):
    """How to load and run a model: the session's arguments, checked."""

    options: Settings = Settings()
    providers: Providers | None = None
    devices: tuple[str, ...] | None = None
    isolated: bool = False
    workers: int = 1
    retries: int = 0
    timeout: float | None = None
    load_timeout: float | None = None
    idle_timeout: float | None = None
    enable_fallback: bool = True
    disabled_optimizers: tuple[str, ...] = ()
    read_config_from_model: bool | None = None
    setup: Calls = ()
    reloading: bool = False  # these options have loaded once, so they write no files again
    copy_model: bool = True
    name: str | None = None
    warmup: Mapping[str, object] | None = None
    auto: bool = False  # it is isolated only where an earlier process has died
    pool: PoolSettings = PoolSettings()
    verify: Verify = False
    choose: Literal["first", "fastest"] = "first"
    start_on: str | None = None
    # These three stay in this process.
    shared: Any = None  # the pool, unless the session has one of its own
    origin: Any = None  # how its first worker was started
    on_progress: Callable[[str, str], object] | None = None

    cwd: str | None = None  # what relative paths in the options are relative to
    options_from_model: bool = False  # onnxruntime uses the model's own options in place of these

    def bare(self) -> "Plan":
        """Without the fields that can't leave this process."""
        return self._replace(shared=None, origin=None, on_progress=None)

    def after_call(self, method: str, arguments: tuple[Any, ...]) -> "Plan":
        setup = dict(self.setup)
        if method in ("set_ep_dynamic_options", "set_property") and method in setup:
            arguments = (setup[method][0] | arguments[0],)
        return self._replace(setup=tuple((setup | {method: arguments}).items()))


class Recipe(NamedTuple):
    snapshot: Snapshot
    plan: Plan

    @classmethod
    def capture(
        cls, source: ModelSource, plan: Plan, stamps: dict[str, Stamp] | None = None
    ) -> "Recipe":
        if in_memory.is_model(source):
            snapshot = in_memory.capture(source, copy_weights=plan.copy_model)
            return cls(snapshot, plan._replace(cwd=working_folder()))
        options = plan.options
        given = options.arguments("add_external_initializers_from_files_in_memory")
        # Tensors given one by one may stand in for any file, and raw options may hold either.
        opaque = options.raw is not None or any(
            method in ("add_initializer", "add_external_initializers")
            for method, _ in options.calls
        )
        context = options.entries.get(CONTEXT_PATH)
        places = Places(
            options.entries.get(WEIGHTS_FOLDER) or None,
            os.path.dirname(context) if context else None,
            None if opaque else [name for names, _ in given for name in names],
        )
        snapshot = snapshots.capture(source, places, copy=plan.copy_model, stamps=stamps)
        carried = takes_options_from_models()
        return cls(snapshot, plan._replace(cwd=working_folder(), options_from_model=carried))


class Fake(NamedTuple):
    """A device of safeort.testing's. It goes by its name, and computes on the CPU."""

    wrong: bool = False
    delay: float = 0.0


class Target(NamedTuple):
    """One place where a recipe may be loaded."""

    name: str  # as `session.device` would say it
    runtime: Literal["onnxruntime", "openvino"]
    providers: Providers = ()  # for onnxruntime
    calls: Calls = ()  # or else, the calls on its options that choose providers
    choosy: bool = False  # fail rather than let the CPU take every node
    fake: Fake | None = None
    label: str = ""  # the hardware's name and its driver's version, once a probe has seen them
    driver: str = ""

    @property
    def accelerated(self) -> bool:
        """Whether it computes on something other than the CPU, which can fail in its own ways."""
        if self.runtime == "openvino":
            return self.name != "openvino:CPU"
        return by_policy(self.calls) or any(
            not traits(name).on_cpu and options.get("device_type") != "CPU"
            for name, options in self.named_providers
        )

    @property
    def named_providers(self) -> Providers:
        """The providers that it names, whether in `providers` or in `calls`."""
        return self.providers + providers_in(self.calls)


def providers_in(calls: Calls) -> Providers:
    """The providers that calls on the options add, each with its options."""
    found = []
    for method, arguments in calls:
        if method == "add_provider":
            found.append((arguments[0], dict(arguments[1])))
        elif method == "add_provider_for_devices":
            device = arguments[0][0]
            # Only OpenVINO's provider is told apart by the type of its device.
            kind = {"device_type": device["type"]} if "OpenVINO" in device["ep_name"] else {}
            found.append((device["ep_name"], kind | device["ep_options"] | arguments[1]))
    return tuple(found)


def portable(options: Settings, purpose: str) -> Settings:
    """`options` as they can leave this process."""
    for method, arguments in options.calls:
        if any(callable(argument) for argument in arguments):
            raise UnsupportedError(
                f"{method}() takes a Python function, which can't be carried {purpose}. "
                "Use it with an in-process session."
            )
    if options.raw is None:
        return options
    kind = type(options.raw).__name__
    if kind not in _warned:
        _warned.add(kind)
        callers.warn(
            f"Raw onnxruntime.{kind} can't be read back in full, so only its attributes and "
            f"well-known config entries are carried {purpose}. Use safeort.{kind} to carry all."
        )
    return options._replace(raw=None)


_warned: set[str] = set()


def refuse_addresses(providers: Providers, options: Settings, purpose: str) -> None:
    """Raise if an option is an address in this process, which would crash any other."""
    for given in (options.entries, *dict(providers + providers_in(options.calls)).values()):
        for key, value in given.items():
            if is_address(key) and value.strip("0x"):
                raise UnsupportedError(
                    f"The option {key!r} is an address in this process, which can't be carried "
                    f"{purpose}. Leave it out, or use it with an in-process session."
                )


def normalize_providers(providers: object, provider_options: object) -> Providers | None:
    """`providers` and `provider_options`, by onnxruntime's rules and with its error class."""
    if providers is None:
        return None
    if isinstance(providers, str):
        providers = [providers]
    if isinstance(providers, set | frozenset):
        providers = sorted(providers, key=lambda name: name == CPU_PROVIDER)
    if not isinstance(providers, Sequence):
        raise ValueError(f"'providers' should be a sequence, not {providers!r}.")
    if provider_options:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
            raise ValueError("'provider_options' should be a sequence as long as 'providers'.")
        providers = list(zip(providers, provider_options, strict=True))
    found: dict[str, dict[str, str]] = {}
    for entry in providers:
        match (entry, {}) if isinstance(entry, str) else entry:
            case [str(name), Mapping() as options]:
                found.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise ValueError(
                    f"Each provider should be a name with an optional dict of options: {entry!r}."
                )
    return tuple(found.items()) or None
