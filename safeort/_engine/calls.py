"""What can be asked of a backend. A call is plain data, so that it can be made again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from safeort._base.control import Control
from safeort._model.values import Feed, Places
from safeort._runtimes.protocol import Backend


class Run(NamedTuple):
    """These values in, and those outputs out. Either `names` or `places` says which."""

    names: Sequence[str] | None
    feed: Feed
    places: Places | None = None

    @property
    def resets(self) -> bool:
        return False

    @property
    def changes_state(self) -> bool:
        return True

    @classmethod
    def into(cls, places: Places, feed: Feed) -> Run:
        return cls(None, feed, places)

    def on(self, backend: Backend, control: Control | None) -> Sequence[object]:
        if self.places is None:
            return backend.run(self.names, self.feed, control)
        return backend.run_into(self.places, self.feed, control)


class Invoke(NamedTuple):
    """Anything but a run."""

    method: str
    arguments: tuple[object, ...] = ()

    @property
    def resets(self) -> bool:
        """Whether it ends a stateful model's sequence."""
        return self.method == "reset_state"

    @property
    def changes_state(self) -> bool:
        return self.method == "set_state"

    def on(self, backend: Backend, control: Control | None) -> object:
        return backend.call(self.method, self.arguments, control)


Call = Run | Invoke
