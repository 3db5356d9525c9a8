"""Finding the files that a model refers to, where its runtime would find them."""

import os
from collections.abc import Collection
from typing import NamedTuple

from safeort._model.files import sniff
from safeort._model.files.sniff import Contents, Problem

Stamp = tuple[int, int, int, int, int] | None

_CLASSES = ("Fail", "RuntimeException", "InvalidGraph")  # which one depends on the version


class Places(NamedTuple):
    """What the options say about a model's other files."""

    weights: str | None = None  # their folder, if not the model's
    contexts: str | None = None  # likewise, for those that a provider compiled
    supplied: Collection[str] | None = ()  # the files that they provide; None if any may be


class Sources(NamedTuple):
    paths: dict[str, str]  # by the name that the model uses
    problem: Problem | None
    complete: bool  # a copy of these files loads just as the files themselves would


class WrongWeightsError(ValueError):
    """The one thing that can't be left to the runtime, which would take any bytes for weights."""


def stamp(path: str) -> Stamp:
    """Changes whenever the file at `path` does, by writing, renaming or a symlink's flip."""
    try:
        s = os.stat(path)
    except (OSError, ValueError):
        return None
    return s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns


def working_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None


def absolute(path: str) -> str:
    """Unlike `os.path.abspath`, it leaves ".." to the system, which knows about symlinks."""
    if os.name == "nt":
        return os.path.abspath(path)  # Windows itself goes by the spelling
    return path if os.path.isabs(path) else os.path.join(working_folder() or "", path)


def find(
    contents: Contents, model: str | None, places: Places, stamps: dict[str, Stamp]
) -> Sources:
    """The files of the model at the absolute path `model`. Each is stamped, even if missing."""
    paths, problem, complete = {}, None, True
    for name, least in contents.needs.items():
        if name in (places.supplied or ()):
            continue
        candidates, rivals = _candidates(name, contents, model, places)
        found = [path for path in candidates if os.path.isfile(path)]
        trouble: str | None
        if not candidates:
            trouble = "is OpenVINO IR, which needs its .bin weights. Pass the .xml file's path."
        elif not found:
            stamps[candidates[0]] = stamp(candidates[0])
            trouble = f'needs the weights file "{candidates[0]}", which is missing. Put it there.'
        else:
            path = paths[name] = found[0]
            stamps[path] = stamp(path)
            trouble = _check(path, least)
            # Versions of onnxruntime disagree on which of two such files counts.
            for rival in filter(os.path.isfile, rivals):
                stamps[rival] = stamp(rival)
                complete &= os.path.samefile(path, rival)
            complete &= _same_without_links(name, path)
        if _outside(name):
            trouble = f"names a weights file outside its own folder, {name!r}. Save it again."
        if contents.format == "ir" and not found and not least:
            continue  # it has no constants
        if trouble:
            problem = problem or Problem(trouble, _CLASSES)
            optional = places.supplied is None and contents.format == "onnx" and not _outside(name)
            optional &= os.pardir not in name.split("/")
            complete &= optional and not found and name not in contents.contexts
    return Sources(paths, problem, complete)


def _candidates(
    name: str, contents: Contents, model: str | None, places: Places
) -> tuple[list[str], list[str]]:
    """Where the file may be, the likeliest first; and where else a runtime might look first."""
    # A symlink's weights may lie beside the link (hub caches) or beside its target (releases).
    models = [model, os.path.realpath(model)] if model else []
    if contents.format == "ir":
        return [os.path.splitext(m)[0] + suffix for m in models for suffix in (".bin", ".BIN")], []
    beside = [os.path.join(os.path.dirname(each), name) for each in models]
    folder = places.contexts if name in contents.contexts else places.weights
    if folder is None:
        return beside or [absolute(name)], []
    return [absolute(os.path.join(folder, name)), *beside], beside[:1]


def _outside(name: str) -> bool:
    first = os.path.normpath(name).split(os.sep)[0]
    return first in ("", os.pardir) or bool(os.path.splitdrive(name)[0])


def _same_without_links(name: str, path: str) -> bool:
    """Whether `name` would mean the same in a folder without symlinks."""
    if os.name == "nt" or os.pardir not in name.split("/"):
        return True
    plain = os.path.join(path.removesuffix(name), os.path.normpath(name))
    return os.path.realpath(plain) == os.path.realpath(path)


def _check(path: str, least: int) -> str | None:
    with open(path, "rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(sniff.HEAD)
    # Real weights may look like a web page by chance, so a file of the right size is trusted.
    if size != least and (verdict := sniff.impostor(head, model=False)):
        trouble = f'needs the weights file "{path}", which {verdict}'
        if 0 < least < size:
            raise WrongWeightsError(Problem(trouble, _CLASSES))
        return trouble
    if size < least:
        return (
            f'needs {least:,} bytes in the weights file "{path}", which has {size:,}: that file '
            "is cut off (truncated) or belongs to another model. Copy both files again."
        )
    return None
