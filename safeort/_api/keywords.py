"""From what the caller passes to what the lifecycle takes: a Plan to load, a Control to run."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from safeort._api.options import RunOptions, SessionOptions
from safeort._api.pool import MAX_WORKERS, WorkerPool
from safeort._base import arguments, vendors
from safeort._base.control import Control
from safeort._devices import names, order
from safeort._engine.admission.loader import Origin
from safeort._engine.admission.trials import host_copy
from safeort._model.raw_options import read_raw
from safeort._model.recipe import Plan, PoolSettings, normalize_providers
from safeort._model.settings import Settings
from safeort._model.values import Feed
from safeort.errors import UnsupportedError


def _session_settings(name: str, options: object) -> Settings:
    if options is None:
        return Settings()
    if isinstance(options, SessionOptions):
        return options._safeort_live().settings
    if vendors.is_raw(options, "SessionOptions"):
        return read_raw(options, "SessionOptions")
    hint = " Providers go in providers=." if isinstance(options, list | tuple) else ""
    raise TypeError(f"{name} must be a SessionOptions, not {options!r:.100}.{hint}")


def checked_warmup(feed: object) -> Feed | None:
    """A copy, since it is run again long after the caller has moved on."""
    if feed is None:
        return None
    if not hasattr(feed, "items"):
        raise TypeError("warmup must be a feed: a dict of arrays by input name")
    return {name: host_copy(value) for name, value in feed.items()}


def _isolation(name: str, isolated: object) -> dict[str, object]:
    """The fields of a Plan that say which process the model runs in."""
    private = dict[str, object](isolated=True, auto=False, shared=None, pool=PoolSettings())
    if isinstance(isolated, WorkerPool):
        pool = isolated._safeort_live().pool
        origin = Origin(pool.launch)
        sharing = {"shared": pool, "pool": pool.settings, "origin": origin}
        return private | sharing | {"workers": pool.settings.size}
    if isinstance(isolated, str) and isolated.lower() == "auto":
        return private | {"isolated": False, "auto": True, "workers": 1}
    if isolated not in (True, False):
        raise TypeError(f'{name} must be True or False, "auto" or a WorkerPool, not {isolated!r}')
    return private if isolated else private | {"isolated": False, "workers": 1}


def _callback(name: str, value: object) -> object:
    arguments.callback(name, value)
    return value


def _switch(name: str, value: int | str) -> bool:
    return int(value) == 1  # onnxruntime's reading, which takes "0" too


def _optimizers(name: str, listed: Iterable[str] | None) -> tuple[str, ...]:
    listed = [listed] if listed and isinstance(listed, str) else listed
    return tuple(arguments.text("An optimizer", each) for each in listed or ())


def _verify(name: str, value: object) -> object:
    if value is None or isinstance(value, bool | np.bool_):
        return bool(value)
    if callable(value):
        return _callback(name, value)
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} must be True, False, a tolerance such as 0.05 or a function of (got, want), "
            f"not {value!r:.100}"
        )
    if value == 1 and isinstance(value, numbers.Integral):  # a tolerance that a blank result meets
        raise TypeError(f"{name}=1 could mean two things. Write True, or 1.0 for a tolerance.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(
            f"{name}={value!r} is not a tolerance. Give a relative error of 0 or more, such as "
            "0.05, or True for one that suits the model."
        )
    return float(value)


def _choose(name: str, value: object) -> str:
    choices = "first", "fastest"
    if (choice := arguments.text(name, value).strip().lower()) not in choices:
        hint = arguments.suggest(value, choices)
        raise ValueError(f'{name} must be "first" or "fastest", not {value!r:.100}.{hint}')
    return choice


def _start_on(name: str, value: object) -> str | None:
    try:
        return None if value is None else names.parse(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be one device of the session's list. {error}") from None


class _Keyword(NamedTuple):
    check: Callable[[str, Any], object]  # takes the name and the value; returns what a Plan keeps
    openvino: bool = False  # whether OpenVINO's Core takes it too


# A keyword sets the field of Plan that has its name, except for the first five: see `revise`.
_TABLE = {
    "sess_options": _Keyword(_session_settings),
    "providers": _Keyword(lambda _, value: value),
    "provider_options": _Keyword(lambda _, value: value),
    "device": _Keyword(lambda _, value: names.parse_list(value)),
    "isolated": _Keyword(_isolation, openvino=True),
    "workers": _Keyword(partial(arguments.integer, low=1, high=MAX_WORKERS), openvino=True),
    "retries": _Keyword(partial(arguments.integer, low=0, high=1000), openvino=True),
    "timeout": _Keyword(arguments.seconds, openvino=True),
    "load_timeout": _Keyword(arguments.seconds, openvino=True),
    "idle_timeout": _Keyword(arguments.seconds, openvino=True),
    "copy_model": _Keyword(arguments.flag, openvino=True),
    "name": _Keyword(lambda k, v: None if v is None else arguments.text(k, v), openvino=True),
    "warmup": _Keyword(lambda _, feed: checked_warmup(feed)),
    "verify": _Keyword(_verify, openvino=True),
    "choose": _Keyword(_choose),
    "start_on": _Keyword(_start_on),
    "on_progress": _Keyword(_callback, openvino=True),
    "enable_fallback": _Keyword(_switch),
    "disabled_optimizers": _Keyword(_optimizers),
    "read_config_from_model": _Keyword(_switch),
}
_OWNER_KEYWORDS = ("env", "on_event")  # these belong to the handle, so a swap can't change them

LOAD_KEYWORDS = tuple(_TABLE)
SESSION_KEYWORDS = (*LOAD_KEYWORDS, *_OWNER_KEYWORDS)
CORE_KEYWORDS = (*(name for name, row in _TABLE.items() if row.openvino), *_OWNER_KEYWORDS)


def revise(plan: Plan, given: Mapping[str, object]) -> Plan:
    """`plan`, with the load keywords in `given` checked and applied."""
    changes: dict[str, Any] = {
        name: row.check(name, given[name]) for name, row in _TABLE.items() if name in given
    }
    if "sess_options" in changes:
        changes |= {"options": changes.pop("sess_options"), "reloading": False}
    if changes.keys() & {"providers", "provider_options", "device"}:
        options, devices = changes.pop("provider_options", None), changes.pop("device", None)
        providers = normalize_providers(changes.get("providers"), options)
        if given.get("device") is not None and (providers or options):
            raise TypeError("Give device= or providers= (with provider_options=), not both.")
        changes |= {"providers": providers, "devices": devices}
    if isolation := changes.pop("isolated", None):
        changes = ({"workers": 1} if plan.shared else {}) | isolation | changes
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
    if plan.start_on is None or any(step.goes_by(plan.start_on) for step in order.listed(plan)):
        return plan
    if "start_on" not in given:  # a swap has changed the list from under it
        return plan._replace(start_on=None)
    listed = [step.target.name for step in order.listed(plan)]
    raise ValueError(
        f"start_on={plan.start_on!r} is not among this session's devices, which are "
        f"{arguments.listing(listed)}. Name one of those, or add it to device=."
    )


def control_for(run_options: object, timeout: object, limit: float | None) -> Control:
    """`timeout` overrides the session's `limit`; infinity lifts it."""
    if timeout is not None:
        limit = arguments.seconds("timeout", timeout, zero=True)
    control = Control(limit)
    if run_options is None:
        return control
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
    else:
        raise TypeError(f"run_options must be a RunOptions, not {run_options!r:.100}")
    return control
