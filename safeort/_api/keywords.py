"""From what the caller passes to what the lifecycle takes: a Plan to load, a Control to run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from safeort._api.options import RunOptions, SessionOptions
from safeort._api.pool import MAX_WORKERS, WorkerPool
from safeort._base import arguments, vendors
from safeort._base.control import Control
from safeort._devices import names
from safeort._engine.admission import Origin
from safeort._engine.trials import host_copy
from safeort._model.raw_options import read_raw
from safeort._model.recipe import Plan, PoolSettings, normalize_providers
from safeort._model.settings import Settings
from safeort.errors import UnsupportedError

LOAD_KEYWORDS = (
    "sess_options", "providers", "provider_options", "device", "isolated", "workers", "retries",
    "timeout", "load_timeout", "idle_timeout", "copy_model", "name", "warmup", "on_progress",
    "enable_fallback", "disabled_optimizers", "read_config_from_model",
)  # fmt: skip


def revise(plan: Plan, given: Mapping[str, Any]) -> Plan:
    """`plan`, with the load keywords in `given` checked and applied."""
    changes: dict[str, Any] = {}
    if "sess_options" in given:
        changes |= {"options": _session_settings(given["sess_options"]), "reloading": False}
    if given.keys() & {"providers", "provider_options", "device"}:
        providers = normalize_providers(given.get("providers"), given.get("provider_options"))
        if given.get("device") is not None and (providers or given.get("provider_options")):
            raise TypeError("Give device= or providers= (with provider_options=), not both.")
        changes |= {"providers": providers, "devices": names.parse_list(given.get("device"))}
    for name in given.keys() & {"timeout", "load_timeout", "idle_timeout"}:
        changes[name] = arguments.seconds(name, given[name])
    if "isolated" in given:
        changes |= {"workers": 1} if plan.shared else {}
        changes |= _isolation(given["isolated"])
    if "name" in given:
        changes["name"] = None if given["name"] is None else arguments.text("name", given["name"])
    if "warmup" in given:
        changes["warmup"] = checked_warmup(given["warmup"])
    if "on_progress" in given:
        arguments.callback("on_progress", given["on_progress"])
        changes["on_progress"] = given["on_progress"]
    if "copy_model" in given:
        changes["copy_model"] = arguments.flag("copy_model", given["copy_model"])
    for name, low, high in (("workers", 1, MAX_WORKERS), ("retries", 0, 1000)):
        if name in given:
            changes[name] = arguments.integer(name, given[name], low, high)
    for name in given.keys() & {"enable_fallback", "read_config_from_model"}:
        changes[name] = int(given[name]) == 1  # onnxruntime's reading, which takes "0" too
    if "disabled_optimizers" in given:
        listed = given["disabled_optimizers"] or ()
        listed = [listed] if isinstance(listed, str) else listed
        changes["disabled_optimizers"] = tuple(arguments.text("An optimizer", n) for n in listed)
    plan = plan._replace(**changes, setup=())
    if plan.shared is not None:
        if plan.workers not in (1, plan.pool.size):
            raise TypeError("A WorkerPool's size is its own. Leave workers= out.")
        plan = plan._replace(workers=plan.pool.size)
    if plan.workers > 1 and not plan.isolated:
        raise UnsupportedError(
            f"workers={plan.workers} needs isolated=True. An in-process session already serves "
            "any number of threads."
        )
    return plan


def _session_settings(options: Any) -> Settings:
    if options is None:
        return Settings()
    if isinstance(options, SessionOptions):
        return options._safeort_live().settings
    if vendors.is_raw(options, "SessionOptions"):
        return read_raw(options, "SessionOptions")
    hint = " Providers go in providers=." if isinstance(options, list | tuple) else ""
    raise TypeError(f"sess_options must be a SessionOptions, not {options!r:.100}.{hint}")


def checked_warmup(feed: Any) -> dict[str, Any] | None:
    """A copy, since it is run again long after the caller has moved on."""
    if feed is None:
        return None
    if not hasattr(feed, "items"):
        raise TypeError("warmup must be a feed: a dict of arrays by input name")
    return {name: host_copy(value) for name, value in feed.items()}


def _isolation(isolated: Any) -> dict[str, Any]:
    private = {"isolated": True, "auto": False, "shared": None, "pool": PoolSettings()}
    if isinstance(isolated, WorkerPool):
        pool = isolated._safeort_live().pool
        origin = Origin(pool.launch)
        sharing = {"shared": pool, "pool": pool.settings, "origin": origin}
        return private | sharing | {"workers": pool.settings.size}
    if isinstance(isolated, str) and isolated.lower() == "auto":
        return private | {"isolated": False, "auto": True, "workers": 1}
    if isolated not in (True, False):
        raise TypeError(f'isolated must be True or False, "auto" or a WorkerPool, not {isolated!r}')
    return private if isolated else private | {"isolated": False, "workers": 1}


def control_for(run_options: Any, timeout: object, plan: Plan) -> Control:
    """`timeout` overrides the session's; infinity lifts it."""
    limit = plan.timeout if timeout is None else arguments.seconds("timeout", timeout, zero=True)
    control = Control(limit)
    if isinstance(run_options, RunOptions):
        record = run_options._safeort_live()
        control.options = record.settings
        record.switch.follow(control)
    elif vendors.is_raw(run_options, "RunOptions"):
        if limit is not None:
            raise UnsupportedError(
                "A timeout can't be combined with raw onnxruntime.RunOptions: it would have to set "
                "their `terminate`, and stop every run that shares them. Use safeort.RunOptions."
            )
        control.raw = run_options
    elif run_options is not None:
        raise TypeError(f"run_options must be a RunOptions, not {run_options!r:.100}")
    return control
