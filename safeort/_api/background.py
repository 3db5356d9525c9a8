"""Calls that don't block their caller: `run_async` and the awaitables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from safeort._api import awaiting
from safeort._api.keywords import control_for
from safeort._api.onnxruntime.port_names import Names
from safeort._base import arguments, sync
from safeort._base.control import Control
from safeort._base.logs import log
from safeort._engine.calls import Run
from safeort._engine.lease import Ending, Lease
from safeort._engine.slot import Slot
from safeort._model.values import Feed
from safeort._runtimes.feeds import Feeds
from safeort.errors import InferenceError

T = TypeVar("T")
Done = Callable[[Any, BaseException | None], object]


def _copied(names: Sequence[str] | None, feed: Feed) -> Run:
    """The caller may change its list and its dict while the run waits in the queue."""
    names = list(names) if isinstance(names, Names | list) else names
    return Run(names, dict(feed) if hasattr(feed, "items") else feed)


def submit(slot: Slot, call: Run, control: Control, done: Done) -> list[None]:
    """Queue a run on the current model. The list that is returned gains an item as it starts."""
    # The job keeps the inputs alive until the run has really stopped, whatever the caller does.
    started: list[None] = []

    def job() -> None:
        started.append(None)
        results = failure = None
        try:
            results = held.perform(call, control)
        except Exception as error:
            failure = error
        except SystemExit:
            return  # the interpreter is exiting, which is no time for callbacks
        finally:
            slot.release(held, wait=False)
        try:
            done(results, failure)
        except BaseException:  # the thread has other callers' jobs to serve
            log("exception", "the callback of run_async raised")

    held = slot.borrow(queued=True)
    try:
        held.model.jobs.submit(job, held.model.plan.workers)
        held.thread = None
    except BaseException as error:
        held.ending = held.ending or Ending("closed", "run", "an interrupted run_async()")
        slot.release(held, wait=False)
        if isinstance(error, RuntimeError):
            raise InferenceError(f"The run couldn't be queued: {error}") from error
        raise
    return started


def run_async(
    slot: Slot,
    names: Sequence[str] | None,
    feed: Feed,
    callback: Callable[..., object],
    user_data: object,
    options: object,
) -> None:
    if callback is None:
        raise TypeError("run_async() needs a callback")
    arguments.callback("callback", callback)
    feed = Feeds(slot.read(Lease.signature)).check(feed)  # onnxruntime raises these at once

    def done(results: object, error: BaseException | None) -> None:
        callback(results or [], user_data, "" if error is None else str(error))

    submit(slot, _copied(names, feed), control_for(options, None, slot.current.model.timeout), done)


async def arun(
    slot: Slot, names: Sequence[str] | None, feed: Feed, options: object, timeout: object
) -> list[Any]:
    control = control_for(options, timeout, slot.current.model.timeout)
    pending = awaiting.pending()
    started = submit(slot, _copied(names, feed), control, pending.settle)
    try:
        if control.timeout is not None:  # a run that is still queued can't notice its deadline
            await pending.wait(control.timeout)
            if not started:
                control.stop("deadline")
                raise control.error()
        return list(await pending.result())
    except Exception:
        raise
    except BaseException:  # the task was cancelled
        control.stop("terminate")
        raise


async def on_thread(call: Callable[[], T]) -> T:
    """Not the loop's executor: it may be full, and it is joined at exit before we can cancel."""
    pending = awaiting.pending()

    def work() -> None:
        try:
            pending.settle(call(), None)
        except BaseException as error:
            pending.settle(None, error)

    sync.start_thread("task", work)
    result: T = await pending.result()
    return result
