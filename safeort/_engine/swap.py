"""Replacing a session's model: load, check, publish with one store, drain, free."""

from __future__ import annotations

from collections.abc import Callable

from safeort._base import sync
from safeort._base.control import Switch
from safeort._base.raw_errors import also, drop_locals
from safeort._engine import sharing
from safeort._engine.events import Event, Reporter
from safeort._engine.lease import Ending, Lease
from safeort._engine.model import Model
from safeort._engine.slot import Slot, may_wait
from safeort._model.recipe import Recipe
from safeort._model.signature import difference
from safeort._model.values import Feed
from safeort.errors import InvalidInputError, SwapError

# A session to take from, or a function from the old recipe to the new.
Source = Slot | Callable[[Recipe], Recipe]

_TRIAL_OVER = Ending("closed", "candidate", "the end of validate()")


def swap(
    slot: Slot,
    source: Source,
    approve: Callable[[Lease], object],
    cancel: Switch,
    *,
    same_signature: bool,
    warmup: Feed | None = None,
    published: Callable[[], object] = lambda: None,
    wait: bool = True,
) -> int:
    """`approve` tries the candidate, and raises to refuse it. Returns the new generation.

    `warmup` is the feed that `approve` tries, which becomes the new model's.
    Without `wait`, the old model drains on a thread of its own.
    """
    candidate = old = None
    others: list[Lease] = []  # the holds that are only for trying the candidate

    def vet(model: Model) -> None:
        # Its own reporter keeps trial runs out of the session's counts.
        others.append(slot.hold(slot.current.number + 1, model, reporter=Reporter()))
        _vet(slot, others[-1], approve, same_signature)
        if warmup is not None:
            model.replan(model.plan._replace(warmup=warmup))

    def load(recipe: Recipe, reporter: Reporter | None = None) -> Lease:
        others.append(held := slot.hold(slot.current.number + 1, Model(recipe), reporter=reporter))
        try:
            held.model.load(cancel)
        except InvalidInputError:
            if recipe.plan.warmup is None or warmup is not None:
                raise
            held.model.replan(held.model.plan._replace(warmup=None))  # it was the old model's
            held.model.load(cancel)
        return held

    try:
        try:
            with slot.swap_lock:
                slot.check()
                if isinstance(source, Slot):
                    candidate = _take(slot, source)
                    vet(candidate.model)
                elif (recipe := source(slot.read(Lease.recipe))).plan.shared is None:
                    candidate = load(recipe)
                    vet(candidate.model)
                else:  # it must not be able to take a pool's other models down with it
                    aside = recipe.plan._replace(shared=None, workers=1)
                    audition = load(recipe._replace(plan=aside), Reporter())
                    vet(audition.model)
                    plan = recipe.plan._replace(warmup=audition.model.plan.warmup, reloading=True)
                    slot.release(audition)
                    candidate = load(recipe._replace(plan=plan))
                if cancel.on:
                    raise ValueError("it was cancelled")
                candidate.number = slot.current.number + 1  # `approve` may have swapped too
                old, slot.current = slot.current, candidate
        except Exception as cause:
            if old is not None:
                raise  # from a signal handler, when the swap had already been made
            for each in filter(None, (*others, candidate)):
                if slot.holds(each):
                    slot.release(each)
            recipe = None  # or the error would keep its copy
            raise _failure(slot, cause, announce=not cancel.on) from cause
        finally:
            if old is not None and candidate is not None:
                _finish(slot, old, candidate, published, wait)
    except BaseException:  # an interrupt can land in any of the releases above
        for held in (*others, old or candidate):
            if held is not None and held is not slot.current and slot.holds(held):
                slot.release(held, wait=False)
        raise
    return candidate.number


def _failure(slot: Slot, cause: Exception, *, announce: bool) -> SwapError:
    drop_locals(cause)
    slot.check()  # then the session's end is the news, whatever it did to the candidate
    error = also(
        SwapError,
        f"The swap failed, and generation {slot.current.number} is still serving. "
        f"{type(cause).__name__}: {cause}",
        *getattr(cause, "_raw", ()),
    )
    error.__cause__ = cause
    if announce:
        slot.emit("swap_failed", error)
    return error


def _take(slot: Slot, source: Slot) -> Lease:
    number = slot.current.number + 1
    if source is slot:
        raise ValueError("a session can't be swapped for itself")
    borrowed = source.borrow()
    try:
        held = slot.hold(number, borrowed.model)
        if borrowed.ending is not None:  # closed before our hold could keep its model
            slot.release(held)
            borrowed.check()
        return held
    finally:
        source.release(borrowed, wait=False)


def _vet(slot: Slot, trial: Lease, approve: Callable[[Lease], object], same: bool) -> None:
    try:
        new = trial.signature()
        if same and new and (change := difference(slot.read(Lease.signature), new)):
            raise ValueError(f"the new model's signature differs: {change}")
        approve(trial)
    finally:
        trial.ending = trial.ending or _TRIAL_OVER
        slot.release(trial, wait=False)
    slot.check()


def _finish(
    slot: Slot, old: Lease, new: Lease, published: Callable[[], object], wait: bool
) -> None:
    try:
        published()
        new.model.start_idling()
        if new.model.in_worker:
            new.model.faults += old.model.faults
        slot.reporter.post(Event("swapped", new.number, new.model.device, None, new.model.name))
        slot.reporter.flush()
    finally:
        sharing.forget(old.model)
    if wait:
        _drain(slot, old)
    else:
        sync.soon("drain", _drain, slot, old)


def _drain(slot: Slot, old: Lease) -> None:
    if may_wait():
        slot.finish_queued(old.model)
    slot.release(old)
