"""Laying a snapshot out as named files, for the loads that can't take it from memory."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Mapping

from safeort._model.files import sources
from safeort._model.files.blob import Blob, Span, scratch_folder
from safeort._model.files.snapshot import Snapshot

_PREFIX = "safeort-stage-"
_ABANDONED = 24 * 3600


class Stage:
    """Files in a private `folder`, which last until `remove`.

    The folder's path is made from `identity`, so it recurs whenever that does. Only while another
    load is using that path does it take the next of a series.
    """

    def __init__(self, files: Mapping[str, tuple[Blob, Span]], identity: str | None = None) -> None:
        for old in _matching("*"):  # left by a process that was killed
            with contextlib.suppress(OSError):
                if time.time() - os.stat(old).st_mtime > _ABANDONED:
                    _remove(old)
        self._root = _claim(identity or os.urandom(16).hex())
        self._pid = os.getpid()
        self._mark = os.path.join(self._root, f"{self._pid}.{os.urandom(4).hex()}")
        self.folder = os.path.join(self._root, "files")
        try:
            os.mkdir(self._mark)
            os.mkdir(self.folder)
            for name, (blob, span) in files.items():
                self._write(name, blob, span)
            self._staged = self._files()
        except BaseException:
            _remove(self._root)
            raise

    def _write(self, name: str, blob: Blob, span: Span) -> None:
        path = os.path.join(self.folder, name)
        if not os.path.abspath(path).startswith(os.path.join(os.path.abspath(self.folder), "")):
            raise OSError(f"{name!r} is outside the model's folder")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if not os.path.exists(path):  # a model may spell one name in two ways
            with open(path, "wb") as file:
                blob.write(file, span)

    def _files(self) -> set[str]:
        paths = (
            os.path.join(top, name) for top, _, names in os.walk(self.folder) for name in names
        )
        return {os.path.relpath(path, self.folder) for path in paths}

    def deliver(self, folder: str) -> None:
        """Put what the runtime has written here into `folder`, where it was meant to go."""
        import shutil

        for name in self._files() - self._staged:
            os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
            shutil.copyfile(os.path.join(self.folder, name), os.path.join(folder, name))

    def remove(self) -> None:
        """A forked child leaves its parent's files alone."""
        if os.getpid() == self._pid and os.path.exists(self._mark):
            _remove(self._root)


def stage(snapshot: Snapshot, *, identified: bool = False) -> tuple[Stage, str | None]:
    """The snapshot's files under their real names, and the model's path among them.

    A model that came as bytes is left out, and has no path. With `identified`, equal models get
    equal paths, and different models different ones.
    """
    name = snapshot.path and os.path.basename(snapshot.path)
    files = {name: (snapshot.model, (0, snapshot.model.size))} if name else {}
    files |= {each: (snapshot.weights, span) for each, span in snapshot.files.items()}
    staged = Stage(files, snapshot.digest() if identified else None)
    return staged, os.path.join(staged.folder, name) if name else None


def in_place(snapshot: Snapshot) -> str | None:
    """The path of the model's own file, spelled as it was given if that still means the same."""
    snapshot.check_sources()
    same = snapshot.path and sources.absolute(snapshot.path) == snapshot.origin
    return snapshot.path if same else snapshot.origin


def sweep(pid: int) -> None:
    """Remove what a dead worker had staged."""
    for mark in _matching(os.path.join("*", f"{pid}.*")):
        _remove(os.path.dirname(mark))


def _claim(identity: str) -> str:
    parent = _parent()
    for turn in itertools.count():
        root = os.path.join(parent, f"{_PREFIX}{identity}-{turn}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(root, 0o700)
            break
    return root


def _remove(root: str) -> None:
    import shutil  # these imports are late because most loads stage nothing

    shutil.rmtree(root, ignore_errors=True)


def _parent() -> str:
    import tempfile

    return scratch_folder() or tempfile.gettempdir()


def _matching(pattern: str) -> list[str]:
    import glob

    try:
        return glob.glob(os.path.join(glob.escape(_parent()), _PREFIX + pattern))
    except OSError:
        return []
