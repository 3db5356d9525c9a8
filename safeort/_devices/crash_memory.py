"""Which models have crashed on which devices of this machine, kept from launch to launch.

A record is for one model, device and driver. `left-*` says that workers crashed until the device
was given up, and `died-*` that an application died with the model loaded in its own process.
That is learnt without a signal handler: a process keeps a `running-*` file locked for as long as
it holds the model, so one that nobody has locked was left by a process that died. A process
can lose the lock by closing its descriptors, so the file also says which process that is.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time

from safeort._base import exits, sync
from safeort._devices import fingerprint, store
from safeort._model.recipe import Recipe, Target, providers_in
from safeort._system import start_time
from safeort._system.descriptors import Descriptor

VERSION = 1
_KEPT_FOR = {"left": 7 * 24 * 3600, "died": 30 * 24 * 3600}
_DIED = "a process died with the model loaded"


def remember(recipe: Recipe, target: Target, reason: str) -> None:
    """The device was left after crashes, so later loads go to the next one if there is one."""
    if not target.fake:
        _record("left", _key(recipe, target), _about(recipe, target), reason)


def forgive(recipe: Recipe, target: Target) -> None:
    """The user has asked for the device again, and the model has loaded on it."""
    if (reason := why_left(recipe, target)) is not None:
        store.remove(store.path_of(f"left-{_key(recipe, target)}.json"))
        if recipe.plan.auto:  # it is still too soon to trust it with the application's process
            _record("died", _key(recipe, target), _about(recipe, target), reason)


def why_left(recipe: Recipe, target: Target) -> str | None:
    """The reason that `remember` was given, if it still holds."""
    # The key can be costly: for an `openvino.Model`, it means turning the model into IR.
    devices = (_holder(path).get("device") for path in store.paths("left-"))
    if target.fake or target.name not in devices:
        return None
    return _recall("left", _key(recipe, target))


def needs_worker(recipe: Recipe, target: Target) -> bool:
    """Whether an earlier process died with this model on this device: the host, or workers."""
    if target.fake:
        return False
    key = _key(recipe, target)
    for path in store.paths(f"running-{key}-"):
        if _reap(path):
            _record("died", key, _about(recipe, target), _DIED)
    return _recall("died", key) is not None or _recall("left", key) is not None


def enter(recipe: Recipe, target: Target) -> Marker:
    """Call before loading in this process, and `leave()` the marker once the model is freed."""
    marker = Marker()
    # Children of fork and of multiprocessing end by os._exit or SIGTERM as a matter of course.
    helpers = sys.modules.get("multiprocessing.process")
    if not (target.fake or _Process.forked or (helpers and helpers.parent_process())):
        with contextlib.suppress(OSError, ValueError):
            path = store.path_of(f"running-{_key(recipe, target)}-{os.urandom(8).hex()}")
            marker.hold(path, _about(recipe, target))
    return marker


def remembered() -> list[dict[str, object]]:
    """Every record that has not expired, for `doctor`."""
    for path in store.paths("running-"):
        key, about = os.path.basename(path).split("-")[1], _holder(path)
        if key != "new" and about and _reap(path):
            _record("died", key, about, _DIED)
    found, drivers = [], store.digest(fingerprint.drivers())
    for kind, seconds in _KEPT_FOR.items():
        for path in store.paths(f"{kind}-"):
            record, age = store.parse(store.read(path), VERSION) or ({}, seconds)
            if path.endswith(".json") and age < seconds and isinstance(record.get("reason"), str):
                expires = time.gmtime(record["time"] + seconds)
                found.append(
                    {name: str(record.get(name, "")) for name in ("device", "model", "reason")}
                    | {"effect": "skipped" if kind == "left" else "isolated"}
                    | {"expires": time.strftime("%Y-%m-%dT%H:%M:%SZ", expires)}
                    | {"same_drivers": record.get("drivers", drivers) == drivers}
                )
    return found


def clear() -> None:
    for path in store.paths("left-") + store.paths("died-"):
        store.remove(path)
    for path in store.paths("running-"):
        _reap(path)


class Marker:
    _path = ""
    _file: Descriptor | None = None

    def hold(self, path: str, about: dict[str, object]) -> None:
        self._path, self._pid = os.path.abspath(path), os.getpid()
        _Process.markers.add(self)
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        self._file = _create_locked(path)
        holder = {"version": VERSION, "time": time.time(), "pid": self._pid, **about}
        os.write(
            self._file.fileno(), json.dumps(holder | {"born": start_time.of(self._pid)}).encode()
        )

    def leave(self) -> None:
        """Never blocks or raises, and may be called again."""
        if self._path and self._pid == os.getpid():
            if sys.platform == "win32" and self._file is not None:
                self._file.close()  # an open file can't be removed there
            store.remove(self._path)
        self.disown()

    def disown(self) -> None:
        self._path, self._file = "", None

    __del__ = leave


def _holder(path: str) -> dict[str, object]:
    """What a marker or a record says."""
    return (store.parse(store.read(path), VERSION) or ({}, 0))[0]


def _reap(path: str) -> bool:
    """Remove a marker if its process has gone, and say whether this call did."""
    match _holder(path):
        case {"pid": int(pid), "born": str(born)} if born and start_time.of(pid) == born:
            return False
    return _remove_unlocked(path)


if sys.platform == "win32":

    def _create_locked(path: str) -> Descriptor:
        return Descriptor(os.open, path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)

    def _remove_unlocked(path: str) -> bool:
        try:
            os.remove(path)
        except OSError:
            return False
        return True

else:
    import fcntl

    def _create_locked(path: str) -> Descriptor:
        draft = os.path.join(os.path.dirname(path), f"running-new-{os.urandom(8).hex()}")
        try:  # it takes its name only once it is locked
            file = Descriptor(os.open, draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rename(draft, path)
        finally:
            store.remove(draft)
        return file

    def _remove_unlocked(path: str) -> bool:
        try:
            with contextlib.closing(Descriptor(os.open, path, os.O_WRONLY | os.O_NONBLOCK)) as file:
                fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.remove(path)
        except OSError:
            return False
        return True


def _key(recipe: Recipe, target: Target) -> str:
    first = (*target.providers, *providers_in(target.calls), ("", {}))[0]
    device = [target.name, target.runtime, first[1].get("device_type"), target.calls and first[0]]
    drivers = fingerprint.drivers(), recipe.plan.pool.variables
    return store.digest([fingerprint.model(recipe.snapshot), device, drivers])


def _about(recipe: Recipe, target: Target) -> dict[str, object]:
    model = recipe.plan.name or os.path.basename(recipe.snapshot.path or "")
    return {"device": target.name, "model": model, "drivers": store.digest(fingerprint.drivers())}


def _record(kind: str, key: str, about: dict[str, object], reason: str) -> None:
    fields = {name: about.get(name, "") for name in ("device", "model", "drivers")}
    store.write(store.path_of(f"{kind}-{key}.json"), VERSION, fields | {"reason": reason[:1000]})
    for each, seconds in _KEPT_FOR.items():
        for expired in store.older(f"{each}-", seconds):
            store.remove(expired)
    for forgotten in store.older("running-", _KEPT_FOR["died"]):
        _reap(forgotten)


def _recall(kind: str, key: str) -> str | None:
    match store.parse(store.read(store.path_of(f"{kind}-{key}.json")), VERSION):
        case {"reason": str(reason)}, age if age < _KEPT_FOR[kind]:
            return reason
    return None


class _Process:
    markers: sync.Registry[Marker] = sync.Registry()
    forked = False


def _after_fork() -> None:
    _Process.forked = True
    for marker in _Process.markers.items():
        marker.disown()  # or this child would keep the lock, and hide its parent's death


def _at_exit() -> None:
    for marker in _Process.markers.items():
        marker.leave()


sync.after_fork(_after_fork)
# Before the handler that frees the models is registered, so after it at exit: a crash there counts.
exits.handlers.append(_at_exit)
