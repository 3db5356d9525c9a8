"""Replacing a session's model: load, check, publish with one store, drain, free."""

from __future__ import annotations

from collections.abc import Callable

from safeort._base import sync
from safeort._base.control import Control
from safeort._base.raw_errors import also, drop_locals
from safeort._devices.order import Skip
from safeort._engine import sharing
from safeort._engine.admission.attempt import Terms
from safeort._engine.calls import Invoke, Run
from safeort._engine.events import Event, Reporter
from safeort._engine.lease import Ending, Lease
from safeort._engine.model import Model
from safeort._engine.slot import Slot, may_wait
from safeort._model.recipe import Recipe
from safeort._model.signature import difference
from safeort._model.values import Feed
from safeort._runtimes.protocol import WARMING
from safeort.errors import InvalidInputError, SwapError

# A session to take from, or a function from the old recipe to the new.
Source = Slot | Callable[[Recipe], Recipe]

_TRIAL_OVER = Ending("closed", "candidate", "the end of validate()")


def swap(
    slot: Slot,
    source: Source,
    validate: Callable[[Lease], object],
    terms: Terms,
    *,
    same_signature: bool,
    warmup: Feed | None = None,
    published: Callable[[], object] = lambda: None,
    wait: bool = True,
) -> int:
    """`validate` tries the candidate, and raises to refuse it. Returns the new generation.

    `warmup` becomes the new model's, in place of the old one's.
    Without `wait`, the old model drains on a thread of its own.
    """
    candidate = old = None
    others: list[Lease] = []  # the holds that are only for trying the candidate

    def vet(model: Model, *, cold: bool = False) -> None:
        # Its own reporter keeps trial runs out of the session's counts.
        others.append(trial := slot.hold(slot.current.number + 1, model, reporter=Reporter()))
        try:
            new = trial.signature()
            if same_signature and new and (change := difference(slot.read(Lease.signature), new)):
                raise ValueError(f"the new model's signature differs: {change}")
            if warmup is not None:
                _rehearse(trial, warmup, terms, cold=cold)
            validate(trial)
        finally:
            trial.ending = trial.ending or _TRIAL_OVER
            slot.release(trial, wait=False)
        slot.check()

    def load(
        recipe: Recipe, terms: Terms, reporter: Reporter | None = None
    ) -> tuple[Lease, list[Skip]]:
        others.append(held := slot.hold(slot.current.number + 1, Model(recipe), reporter=reporter))
        try:
            return held, held.model.load(terms)
        except InvalidInputError:
            if recipe.plan.warmup is None or (warmup is not None and not same_signature):
                raise
            # The feed was the old model's, or else `vet` is about to say what is wrong.
            held.model.replan(held.model.plan._replace(warmup=None))
            return held, held.model.load(terms)

    def admit(recipe: Recipe) -> Lease:
        if warmup is not None:
            recipe = recipe._replace(plan=recipe.plan._replace(warmup=warmup))
        if recipe.plan.shared is None:
            held, _ = load(recipe, terms)
            vet(held.model)
            return held
        # It must not be able to take a pool's other models down, so it is tried alone first.
        alone = recipe._replace(plan=recipe.plan._replace(shared=None, workers=1))
        audition, refused = load(alone, terms, Reporter())
        vet(audition.model)
        plan = recipe.plan._replace(warmup=audition.model.plan.warmup, reloading=True)
        slot.release(audition)
        return load(recipe._replace(plan=plan), terms._replace(refused=refused))[0]

    try:
        try:
            with slot.swap_lock:
                slot.check()
                if isinstance(source, Slot):
                    candidate = _take(slot, source)
                    vet(candidate.model, cold=True)
                    if warmup is not None:
                        candidate.model.replan(candidate.model.plan._replace(warmup=warmup))
                else:
                    candidate = admit(source(slot.read(Lease.recipe)))
                if any(switch.on for switch in terms.cancel):
                    raise ValueError("it was cancelled")
                candidate.number = slot.current.number + 1  # `validate` may have swapped too
                old, slot.current = slot.current, candidate
        except Exception as cause:
            if old is not None:
                raise  # from a signal handler, when the swap had already been made
            for each in filter(None, (*others, candidate)):
                if slot.holds(each):
                    slot.release(each)
            cancelled = any(switch.on for switch in terms.cancel)
            raise _failure(slot, cause, announce=not cancelled) from cause
        finally:
            if old is not None and candidate is not None:
                _finish(slot, old, candidate, published, wait)
    except BaseException:  # an interrupt can land in any of the releases above
        for held in (*others, old or candidate):
            if held is not None and held is not slot.current and slot.holds(held):
                slot.release(held, wait=False)
        raise
    return candidate.number


def _rehearse(trial: Lease, feed: Feed, terms: Terms, *, cold: bool) -> None:
    """A candidate that is warm must run its feed within `timeout`, or no call would be served."""
    model = trial.model

    def run(control: Control) -> None:
        control.options = WARMING
        for switch in terms.cancel:
            switch.follow(control)
        trial.perform(Run(None, feed), control)
        if model.stateful:
            trial.perform(Invoke("reset_state"), None)

    if cold or model.plan.warmup is None:
        model.loader.progress("warming", model.device)
        run(Control(model.plan.load_timeout or model.loader.warm_up_limit(), "load"))
    if model.timeout is not None:
        run(Control(model.timeout))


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


def _finish(
    slot: Slot, old: Lease, new: Lease, published: Callable[[], object], wait: bool
) -> None:
    try:
        published()
        if all(h.reporter is slot.reporter for h in list(old.model.audience.holders) if h.listens):
            old.model.promoter.retire()  # though a borrow may keep the model itself
        new.model.start_timers()
        if new.model.in_worker:
            new.model.loader.faults += old.model.loader.faults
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
