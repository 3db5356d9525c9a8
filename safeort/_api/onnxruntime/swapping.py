"""The arguments of `swap` and `watch`, checked and turned into a swap."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from safeort._api.handle import Handle
from safeort._api.keywords import LOAD_KEYWORDS, checked_warmup, revise
from safeort._api.onnxruntime.runnable import Borrow, ModelRef, model_ref
from safeort._api.options import SessionOptions
from safeort._base import arguments, callers
from safeort._base.control import Switch
from safeort._engine import swap as swaps
from safeort._engine.admission.attempt import Terms
from safeort._engine.lease import Ending, Lease
from safeort._engine.slot import Slot
from safeort._engine.watch import Stamps, Watcher
from safeort._model.files.sources import working_folder
from safeort._model.recipe import Plan, Recipe
from safeort.errors import OwnershipError, UnsupportedError

_TRIAL_KEYWORDS = ("validate", "same_signature")


class SwapOrder:
    """One swap's arguments. Mistakes in them are raised at once, and not as a SwapError."""

    def __init__(self, slot: Slot, function: str, given: Mapping[str, Any]) -> None:
        arguments.reject_unknown(function, given, _TRIAL_KEYWORDS + LOAD_KEYWORDS)
        self._slot = slot
        self._warmup = checked_warmup(given.get("warmup"))
        self._validate: Callable[[ModelRef], object] | None = given.get("validate")
        arguments.callback("validate", self._validate)
        self._same = arguments.flag("same_signature", given.get("same_signature", False))
        self._settings = {name: given[name] for name in LOAD_KEYWORDS if name in given}
        self._settings.pop("warmup", None)
        checked = revise(slot.current.model.plan, self._settings)
        # Copied now, since the caller may close the options before a watcher gets to use them.
        self._options = checked.options if "sess_options" in given else None
        self._settings.pop("sess_options", None)
        self._cancel = Switch()
        options = given.get("sess_options")
        flags = [options._safeort_live().switch] if isinstance(options, SessionOptions) else []
        named = any(given.get(name) is not None for name in ("device", "providers"))
        self._terms = Terms([self._cancel, *flags], afresh=named, swapping=True)
        self._site = callers.call_site()  # now, since the swap may be made on another thread

    def cancel(self) -> None:
        """Stop loading or warming the candidate, and refuse it, unless it is already serving."""
        self._cancel.set(True)

    def load(self, model: Any, stamps: Stamps | None = None) -> int:
        """A watcher, which passes `stamps`, has no time to wait for the old model's runs."""
        return self._swap(
            lambda old: Recipe.capture(model, self._plan(old), stamps), wait=stamps is None
        )

    def reload(self) -> int:
        return self._swap(lambda old: old._replace(plan=self._plan(old)))

    def take(self, session: Handle[Any]) -> int:
        source = session._safeort_live()
        if not isinstance(source, Slot):
            raise TypeError(f"swap() takes a path, bytes or a session, not {session!r}")
        if self._settings or self._options is not None:
            raise TypeError("A session is swapped in as it is, so load settings can't be given.")
        ending = Ending("moved", session._safeort_noun, self._site)

        def published() -> None:
            try:
                session._safeort_disown(ending)
            except OwnershipError:
                return  # it was closed or moved meanwhile; our hold has kept its model
            source.close(ending, None, False)

        return self._swap(source, published=published)

    def _plan(self, old: Recipe) -> Plan:
        plan = revise(old.plan, self._settings)
        if self._options is None:
            return plan
        return plan._replace(options=self._options, reloading=False, cwd=working_folder())

    def _swap(self, source: swaps.Source, **keywords: Any) -> int:
        keywords |= {"same_signature": self._same, "warmup": self._warmup}
        return swaps.swap(self._slot, source, self._approve, self._terms, **keywords)

    def _approve(self, held: Lease) -> None:
        if self._validate is None:
            return
        verdict = self._validate(model_ref(Borrow(self._slot, None, held), quiet=True))
        if hasattr(verdict, "__await__"):
            getattr(verdict, "close", lambda: None)()
            raise TypeError("validate must be an ordinary function, not a coroutine")
        if verdict is not None and not verdict:  # numpy's False is not Python's
            raise ValueError(f"validate returned {verdict!r}")

    def perform(self, model: Any) -> int:
        if model is None:
            return self.reload()
        return self.take(model) if isinstance(model, Handle) else self.load(model)


def reload(slot: Slot, settings: Mapping[str, Any]) -> None:
    SwapOrder(slot, "set_providers", settings).reload()


class Watch(Handle[Watcher]):
    """From `session.watch()`. Even if dropped, it goes on until it or its session is closed."""

    _safeort_noun = "Watch"
    _safeort_quiet = True
    _safeort_closes_when_dropped = False


def watch(slot: Slot, path: Any, given: Mapping[str, Any]) -> Watch:
    request = SwapOrder(slot, "watch", {"same_signature": True, **given})
    if path is None:
        if slot.read(Lease.recipe).snapshot.path is None:
            raise UnsupportedError("This model was given as bytes, so watch() needs a path.")
    else:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"watch() takes the path of a model file, not {type(path).__name__}")
        path = os.path.join(os.getcwd(), os.fsdecode(path))
        if os.path.isdir(path):
            raise ValueError(
                f'"{path}" is a folder. Pass the model file; its weights are watched too.'
            )
        if not os.path.isdir(os.path.dirname(path)):
            raise ValueError(f'The folder of "{path}" does not exist. Check the path.')
    return Watch.__new__(Watch)._safeort_own(Watcher(slot, path, request.load, request.cancel))
