"""What `safeort exec` tells its user about the program that it is running."""

from __future__ import annotations

import collections
import sys
import time
import warnings
from collections.abc import Sequence
from importlib.machinery import PathFinder

from safeort._base import callers
from safeort._engine.events import Event

_EMBED_A_RUNTIME = (
    "onnxruntime_genai",
    "openvino_genai",
    "sherpa_onnx",
    "winrt.windows.ai.machinelearning",
    "winsdk.windows.ai.machinelearning",
)
_MANY_SESSIONS, _SHORT_WHILE = 10, 60.0


class ImportWatcher:
    """For `sys.meta_path`. It finds nothing, and warns of libraries that `install` can't reach."""

    def __init__(self) -> None:
        self._unseen = set(_EMBED_A_RUNTIME)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name not in self._unseen or PathFinder.find_spec(name, path) is None:
            return
        if sys._getframe(2).f_globals.get("__name__") == "importlib.util":
            return  # the program only asks whether it is installed
        self._unseen.discard(name)
        warnings.warn(
            f"{name} has a runtime of its own, which safeort exec can't protect. Import it in a "
            f"worker instead, with safeort.WorkerPool().import_module({name!r}).",
            stacklevel=2,
        )


class ChurnWatcher:
    """An `on_event` that notices when a program starts one worker after another."""

    def __init__(self) -> None:
        self._closed = collections.deque[float](maxlen=_MANY_SESSIONS)
        self._warned = False

    def __call__(self, event: Event) -> None:
        now, closed = time.perf_counter(), self._closed
        if event.kind == "closed":
            closed.append(now)
        churning = len(closed) == _MANY_SESSIONS and now - closed[0] < _SHORT_WHILE
        if event.kind == "loaded" and churning and not self._warned:
            self._warned = True
            callers.warn(
                "This program makes many short-lived sessions, and each starts a worker. Run it "
                "with safeort exec --pool, so that they share one."
            )
