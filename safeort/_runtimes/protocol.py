"""What the rest of safeort needs from a loaded model."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from safeort._base.control import Control
from safeort._model.settings import Settings
from safeort._model.signature import DType, Placement, Signature
from safeort._model.values import Array, Feed

# A graph that was captured in a warm-up would be replayed on the warm-up's own memory.
WARMING = Settings(entries={"gpu_graph_id": "-1"})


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

        A place has been filled if its result `is` that place. Results may be
        Packed, or values on a device.

        A caller with a companion never changes the dicts that it has passed. If it passes the same
        ones again, it may get a sequence that is not a list. Every place has then been filled.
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

    def holds_values(self) -> bool:
        """Whether the application has values on the device that a close would take with it."""
        return False

    def complete(self) -> bool:
        """Whether every worker has the model."""
        return True

    def fill(self, control: Control) -> None:
        """Load the model into each worker that lacks it."""
        return

    def end_workers(self) -> None:
        """The device has failed, so end the processes that have it open."""
        return

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array that a run can use without a copy."""
        return np.empty(shape, dtype)
