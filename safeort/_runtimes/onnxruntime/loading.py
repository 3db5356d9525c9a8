"""Loading a recipe into onnxruntime."""

from __future__ import annotations

import contextlib
import traceback
from collections import Counter
from collections.abc import Iterable
from typing import Any

from safeort._base.control import Control, locked
from safeort._model.providers import CPU_PROVIDER, DIRECTML, DRIVERLESS, device_name, traits
from safeort._model.recipe import Providers, Recipe, Target, portable, providers_in
from safeort._model.settings import PROVIDER_CALLS, Calls, Environment, ExecutionMode, Settings
from safeort._runtimes.onnxruntime import process_state, providers
from safeort._runtimes.onnxruntime.construction import construct
from safeort._runtimes.onnxruntime.running import OnnxRuntimeBackend
from safeort._runtimes.protocol import Backend
from safeort._runtimes.serialized import Device, Serialized
from safeort._system import native
from safeort.errors import DeviceUnavailableError


def load(recipe: Recipe, target: Target, control: Control) -> Backend:
    process_state.apply()
    chosen, calls = ((), ()) if target.fake else providers.choose(target)
    wanted = [name for name, _ in chosen + providers_in(calls)]
    settings = _settings(recipe, calls, wanted)
    lock = Device.lock
    if not _take_turns(wanted) and not settings.may_pick_any_provider():
        return _load(recipe, target, settings, chosen, wanted, control)

    def load_in_turn() -> OnnxRuntimeBackend:
        try:
            return _load(recipe, target, settings, chosen, wanted, control)
        except Exception as error:
            # A failed load's frames hold a native session, which must go while the lock is held.
            for each in filter(None, (error, error.__cause__)):
                traceback.clear_frames(each.__traceback__)
            raise

    backend = locked(lock, control.check, load_in_turn)
    if not _take_turns(backend.placement.providers):
        return backend
    backend.placement = backend.placement._replace(concurrent=False)
    return Serialized(backend, lock)


def _take_turns(names: Iterable[str]) -> bool:
    return any(traits(name).takes_turns for name in names)


def _settings(recipe: Recipe, calls: Calls, wanted: list[str]) -> Settings:
    """The caller's settings, plus those that this load can't do without."""
    settings = recipe.plan.options
    if calls:  # a call can't be undone, so it must not be made on the caller's raw options
        settings = portable(settings, "to a plugin provider")
    values, entries = dict(settings.values), dict(settings.entries)
    if recipe.plan.reloading and values.get("optimized_model_filepath"):
        values["optimized_model_filepath"] = ""
    if Environment.settings.threads:
        values["use_per_session_threads"] = False
    elif values.get("intra_op_num_threads", 0) < 1 and native.confined():
        # onnxruntime would count every core. Given a number, it also stops pinning its threads.
        values["intra_op_num_threads"] = native.usable_cores()
    if DIRECTML in wanted:
        values |= {"enable_mem_pattern": False, "execution_mode": ExecutionMode.ORT_SEQUENTIAL}
    if not set(wanted) <= set(DRIVERLESS):
        entries["session.record_ep_graph_assignment_info"] = "1"
    own_calls = tuple(call for call in settings.calls if call[0] not in PROVIDER_CALLS)
    return Settings(values, entries, own_calls + calls, settings.raw)


def _load(
    recipe: Recipe,
    target: Target,
    settings: Settings,
    chosen: Providers,
    wanted: list[str],
    control: Control,
) -> OnnxRuntimeBackend:
    accelerated = not set(wanted) <= set(DRIVERLESS)
    session, keep = construct(recipe, target, settings, chosen, accelerated, control)

    # A provider that fails to start is dropped without an error.
    got = session.get_providers()
    if wanted and wanted[0].endswith("ExecutionProvider") and wanted[0] not in got:
        del session
        message = f"onnxruntime could not start {wanted[0]}, and fell back to {got[0]}"
        raise DeviceUnavailableError(message)
    busy = _assignment(session) if accelerated else {}
    serving = next((name for name in got if name in busy), got[0])
    if target.choosy and serving != got[0]:
        del session
        raise DeviceUnavailableError(
            f"{got[0]} takes none of this model's nodes, so all of it would run on the CPU"
        )
    options = dict((*chosen, *providers_in(settings.calls))).get(serving, {})
    # "dml" names no adapter, so the session reports the one that was taken, as in "dml:1".
    as_asked = target.providers and serving == got[0] and target.name != "dml"
    device = target.name if as_asked else device_name(serving, options)
    backend = OnnxRuntimeBackend(session, device, keep)
    if busy:
        left = dict(busy.get(CPU_PROVIDER, Counter()).most_common())
        backend.placement = backend.placement._replace(cpu_operators=left)
    if target.fake:
        device = "dml:0" if target.name == "dml" else target.name
        listed = dict((*target.providers, (CPU_PROVIDER, {})))
        backend.placement = backend.placement._replace(device=device, providers=listed)
    for method, arguments in recipe.plan.setup:
        backend.call(method, arguments, None)
    return backend


def _assignment(session: Any) -> dict[str, Counter[str]]:
    """The operators that each provider took. It is empty if that wasn't recorded: the caller's raw
    options can't be given the entry for it."""
    found: dict[str, Counter[str]] = {}
    with contextlib.suppress(Exception):
        for subgraph in session.get_provider_graph_assignment_info():
            taken = found.setdefault(subgraph.ep_name, Counter())
            taken.update(node.op_type for node in subgraph.get_nodes())
    return found
