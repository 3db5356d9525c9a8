"""What has been found about one model on a device, kept from launch to launch.

A record holds a verdict, sizes and times. It never holds an input or an output.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from safeort._devices import fingerprint, store
from safeort._model.recipe import Plan, Target

VERSION = 1
_KEPT_FOR = 7 * 24 * 3600


class Record:
    """The answer to one `question` about the model with this `digest`, on these devices."""

    def __init__(
        self, digest: str, plan: Plan, targets: Sequence[Target], question: object
    ) -> None:
        devices = [(each.name, each.providers, each.calls) for each in targets]
        settings = plan.options[:3], plan.disabled_optimizers, plan.pool.variables, plan.verify
        key = store.digest([digest, devices, settings, question, fingerprint.current()])
        self._path = store.path_of(f"finding-{key}.json")
        # Nothing tells one function from another, and a fake's faults are only rehearsed.
        self._kept = not callable(plan.verify) and not any(each.fake for each in targets)

    def read(self) -> dict[str, object]:
        found = store.parse(store.read(self._path), VERSION) if self._kept else None
        return found[0] if found and found[1] < _KEPT_FOR else {}

    def write(self, fields: Mapping[str, object]) -> None:
        if self._kept:
            store.write(self._path, VERSION, fields)
            for expired in store.older("finding-", _KEPT_FOR):
                store.remove(expired)

    def remove(self) -> None:
        store.remove(self._path)


def clear() -> None:
    for path in store.paths("finding-"):
        store.remove(path)
