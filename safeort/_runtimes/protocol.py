"""What the rest of safeort needs from a loaded model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from safeort._base.control import Control
from safeort._model.settings import Settings
from safeort._model.signature import DType, Placement, Signature
from safeort._model.values import Array, Feed
from safeort.errors import SafeOrtError

# A graph that was captured in a warm-up would be replayed on the warm-up's own memory.
WARMING = Settings(entries={"gpu_graph_id": "-1"})


def _nothing(*_: object) -> None:
    """For a hook that nobody needs."""


class Hooks(NamedTuple):
    """How a load, and later a backend with workers, reaches its model. None of these blocks."""

    name: str = ""
    progress: Callable[[str], object] = _nothing
    warmup: Callable[[], Feed | None] = _nothing
    context: Callable[[], Mapping[str, object]] = dict  # for a crash report
    lost: Callable[[SafeOrtError | None], object] = _nothing  # a worker; with the news, if any
    restored: Callable[[], object] = _nothing  # a worker
    stirred: Callable[[], object] = _nothing  # there is a new worker to load into
    faults: list[str] = []  # noqa: RUF012 - failures to rehearse, one for each of the next runs


class Backend(Protocol):
    """Safe from any number of threads. It raises only safeort's errors."""

    signature: Signature
    placement: Placement

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> list[Any]:
        """onnxruntime's `run`. The results belong to the caller."""

    def run_into(
        self, outputs: dict[str, Any], feed: Feed, control: Control | None
    ) -> Sequence[Any]:
        """Run with a destination for each output: None, an array, Packed, OnDevice or Pointer.

        An array is only an offer: if the result `is` that array, it was filled. Results may be
        Packed, or values on a device.

        A caller with a companion never changes the dicts that it has passed. If it passes the same
        ones again, it may get a sequence that fetches the results only when it is read.
        """

    def call(self, method: str, arguments: tuple[Any, ...], control: Control | None) -> Any:
        """One of the rarely used methods of onnxruntime's session."""

    def cancel(self) -> None:
        """Stop every run, now and later. Never blocks."""

    def close(self, wait: bool) -> None:
        """Free everything, perhaps again. No call is in flight. Without `wait`, never block."""

    def after_fork(self, busy: bool) -> bool:
        """In a forked child: disown what was inherited, and say whether it can still serve."""

    # The rest matter only where there are workers.

    def worker_pids(self) -> tuple[int, ...]:
        return ()

    def ready(self) -> bool:
        """Whether a call can be made now."""
        return True

    def whole(self) -> bool:
        """Whether there is nothing for `mend` to do."""
        return True

    def mend(self, control: Control) -> None:
        """Load the model into each worker that lacks it."""
        return

    def spoil(self) -> None:
        """The device has failed, so end the processes that have it open, unless that is ours."""
        return

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array that a run can use without a copy."""
        return np.empty(shape, dtype)


def warm(backend: Backend, feed: Feed, control: Control) -> None:
    control.options = WARMING
    try:
        backend.run(None, feed, control)
    finally:
        control.options = None
    if backend.placement.stateful:
        backend.call("reset_state", (), None)
