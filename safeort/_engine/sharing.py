"""Unpickled copies of one session share one loaded model.

Task engines unpickle their arguments for every task and drop them afterwards, so the model is also
kept for a while after its last copy has been dropped. Closing a copy ends that.
"""

from __future__ import annotations

from collections.abc import Callable

from safeort._base import sync, timers
from safeort._engine.events import Reporter
from safeort._engine.lease import Lease
from safeort._engine.model import Model
from safeort._model.recipe import Recipe

_KEEP_FOR = 300.0
_KEEP_AT_MOST = 8


class _Shelf:
    lock = sync.Lock()
    kept: dict[str, tuple[Lease, timers.Timer]] = {}  # noqa: RUF012 - least recent first


sync.after_fork(lambda: setattr(_Shelf, "lock", sync.Lock()))


def adopt(token: str, recipe: Callable[[], Recipe], hold: Callable[[Model], Lease]) -> Lease:
    """A hold on the model that `token` stands for. It loads when it is first used."""
    with _Shelf.lock:
        keeper, timer = _Shelf.kept.pop(token, (None, None))
        if timer is not None:
            timer.cancel()
        if keeper is None or keeper.model.retired or keeper.model.token != token:
            stale, keeper = keeper, Lease(0, Model(recipe(), token), Reporter(), listens=False)
            keeper.model.audience.holders[keeper] = None
            if stale is not None:
                stale.model.release(stale, False)
        model = keeper.model
        _Shelf.kept[token] = keeper, timers.after(_KEEP_FOR, lambda: _expire(model))
        held = hold(model)
        excess = [kept.model for kept, _ in list(_Shelf.kept.values())[:-_KEEP_AT_MOST]]
    for each in excess:
        forget(each)
    return held


def _expire(model: Model) -> None:
    sync.start_thread("unload", forget, model)


def forget(model: Model) -> None:
    """From now on, `model` lives only as long as its copies do."""
    for token, (keeper, timer) in _Shelf.kept.copy().items():
        if keeper.model is model:
            with _Shelf.lock:
                _Shelf.kept.pop(token, None)
            timer.cancel()
            model.release(keeper, False)
