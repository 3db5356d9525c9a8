"""A private copy of a model and its weights, so that what was loaded is what is served.

A file that looks wrong is not copied, and not refused either: the runtime is shown the file itself,
and decides. So is one whose layout can't be copied faithfully, and any with `copy_model=False`.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from safeort._base import sync
from safeort._base.raw_errors import also
from safeort._model.files import sniff, sources
from safeort._model.files.blob import SMALL, Blob, Span
from safeort._model.files.onnx_file import MalformedError, OnnxFile, Unread
from safeort._model.files.sniff import Contents, Problem
from safeort._model.files.sources import Places
from safeort._model.files.sources import Stamp as Stamp
from safeort._model.files.sources import stamp as stamp
from safeort._model.operators import Operators
from safeort.errors import ModelLoadError, SafeOrtError


class OpenVinoModel(Protocol):
    def clone(self) -> object: ...
    def get_ordered_ops(self) -> object: ...


ModelSource = str | bytes | bytearray | memoryview | os.PathLike[str] | OpenVinoModel

T = TypeVar("T")

_NOTHING = Blob()
_PROTOBUF_LIMIT = 2**31 - 1
_WAIT_FOR_WRITER = 1.0  # seconds, at a pipe


class Snapshot(NamedTuple):
    format: sniff.Format
    model: Blob  # empty for a file that was not copied
    weights: Blob  # every other file that the model needs, end to end
    files: dict[str, Span]  # where each is in `weights`, by the name that the model uses
    nested: bool  # the runtime must find the files on disk; it can't take them from memory
    path: str | None  # as the caller gave it
    stamps: dict[str, Stamp]  # the state of each source file when it was read, the model first
    origin: str | None = None  # `path`, made absolute
    copied: bool = True  # or else each load reads the source files
    problem: Problem | None = None  # the likely cause, should the load fail
    places: Places = Places()

    @classmethod
    def of_ir(cls, xml: bytes, weights: bytes | bytearray | memoryview) -> Snapshot:
        """OpenVINO IR that is in memory, and stays there."""
        held = Blob.of(weights)
        return cls("ir", Blob.of(xml), held, {"": (0, held.size)}, False, None, {})

    @property
    def label(self) -> str:
        if self.path is None and self.format == "ir" and not self.files:  # an openvino.Model
            return "in memory"
        return _label(self.path)

    def changed(self) -> str | None:
        """A source file that is no longer as it was."""
        return next((path for path, before in self.stamps.items() if stamp(path) != before), None)

    def check_sources(self) -> None:
        """For a load that reads the source files, before it and after."""
        if path := self.changed():
            text = (
                f'can\'t be loaded again: "{path}" has changed since the session was made, and the '
                "session has no private copy of it (as with copy_model=False). Use swap() to load "
                "the new files."
            )
            raise _error(self.path, Problem(text, ("Fail",)))

    def copy(self) -> Snapshot:
        """The same model with a private copy, if one can be made."""
        self.check_sources()
        result = capture(self.origin or self.model.view(), self.places)
        self.check_sources()
        return result._replace(path=self.path) if result.stamps == self.stamps else self

    def digest(self) -> str:
        """Equal for equal models, and only for them."""
        import hashlib

        digest = hashlib.sha256(repr(self.files if self.copied else self.stamps).encode())
        for blob in (self.model, self.weights):
            digest.update(blob.view())
        return digest.hexdigest()[:32]

    def inlined(self) -> bytes | None:
        """An ONNX model with its weights inside, unless that is too large."""
        if self.format != "onnx" or self.model.size + self.weights.size > _PROTOBUF_LIMIT:
            return None
        weights = self.weights.view()
        parts = {name: weights[start : start + size] for name, (start, size) in self.files.items()}
        return OnnxFile(self.model.view()).inlined(parts.get)

    def operators(self) -> Operators | None:
        return self.read(OnnxFile.operators)

    def read(self, part: Callable[[OnnxFile], T]) -> T | None:
        """None unless it is an ONNX model that can be read."""
        if self.format != "onnx" or self.problem is not None:
            return None
        with contextlib.suppress(OSError, MalformedError, RecursionError):
            if self.copied or self.origin is None:
                return part(OnnxFile(self.model.view()))
            with open(self.origin, "rb") as file:
                found = part(OnnxFile(Unread(file)))
            return None if self.changed() else found
        return None

    def explain(self, device: str, message: str) -> tuple[str, tuple[str, ...]]:
        """What to say when a runtime fails with `message`, and onnxruntime's classes for it."""
        if self.problem is None:
            return f"The model {self.label} can't be loaded on {device}: {message}", ()
        text = f"The model {self.label} {self.problem.text}\nLoading it on {device} gave: {message}"
        return text, self.problem.raw


def capture(
    source: ModelSource,
    places: Places = Places(),  # noqa: B008 - it is immutable
    *,
    copy: bool = True,
    stamps: dict[str, Stamp] | None = None,
) -> Snapshot:
    """`stamps` is filled in even on failure, so that a watcher learns which files to wait for."""
    stamps = {} if stamps is None else stamps
    if isinstance(source, bytes | bytearray | memoryview):
        path = None
    elif isinstance(source, str | os.PathLike):
        source = path = os.fsdecode(source)
    else:
        raise TypeError(
            f"Unable to load from type {type(source).__name__!r}: pass a path, or the model's "
            "bytes (for an onnx.ModelProto, model.SerializeToString())"
        )
    try:
        snapshot = _capture(source, places, copy, stamps)
    except sources.WrongWeightsError as error:
        raise _error(path, error.args[0]) from None
    except SafeOrtError:
        raise
    except OSError as error:
        raise _error(path, Problem(f"can't be read: {error}", ("Fail",))) from error
    if changed := snapshot.changed():
        text = f'was still being written: "{changed}" changed while it was read. Try again.'
        raise _error(path, Problem(text))
    return snapshot


def _capture(
    source: str | bytes | bytearray | memoryview,
    places: Places,
    copy: bool,
    stamps: dict[str, Stamp],
) -> Snapshot:
    path = origin = None
    model: Blob | None
    if isinstance(source, str):
        path, origin = source, sources.absolute(source)
        model, contents = _open(path, origin, stamps)
    else:
        model = Blob.of(source)
        contents = sniff.examine(model.view())
    found = sources.find(contents, origin, places, stamps)
    problem = contents.problem or found.problem
    # A stream can't be read a second time, and bytes with no other files are their own copy.
    from_memory = model is not None and origin not in stamps
    copied = copy and contents.understood and found.complete
    copied |= from_memory and (path is not None or not contents.needs)
    weights, files = _NOTHING, dict[str, Span]()
    if not copied:
        model = model if from_memory else None
    else:
        if model is None and origin is not None:
            model = Blob.join([origin], os.path.getsize(origin))[0]
        weights, files = _copy_files(found.paths)
    nested = contents.nested or files.keys() != contents.needs.keys()
    if contents.needs:  # so that they mean the same after a change of folder
        folder = places.weights or (None if path else "")
        places = places._replace(
            weights=None if folder is None else sources.absolute(folder),
            contexts=None if places.contexts is None else sources.absolute(places.contexts),
        )
    held = contents.format, model or _NOTHING, weights, files, nested
    return Snapshot(*held, path, dict(stamps), origin, copied, problem, places)


def _copy_files(paths: dict[str, str]) -> tuple[Blob, dict[str, Span]]:
    if not paths:
        return _NOTHING, {}
    real = {name: os.path.realpath(path) for name, path in paths.items()}
    distinct = list(dict.fromkeys(real.values()))
    blob, spans = Blob.join(distinct, sum(map(os.path.getsize, distinct)))
    where = dict(zip(distinct, spans, strict=True))
    return blob, {name: where[path] for name, path in real.items()}


def _open(path: str, origin: str, stamps: dict[str, Stamp]) -> tuple[Blob | None, Contents]:
    """What the file is, and its content too if that has been read."""
    stamps[origin] = stamp(origin)
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        where = "" if origin == path else f' (looked for "{origin}")'
        text = (
            f"does not exist{where}. Check the path.\n[ONNXRuntimeError] : 3 : NO_SUCHFILE : Load "
            f"model from {path} failed:Load model {path} failed. File doesn't exist"
        )
        raise _error(path, Problem(text, ("NoSuchFile", "FileNotFoundError"))) from None
    if stat.S_ISDIR(status.st_mode):
        inside = sorted(n for n in os.listdir(path) if n.lower().endswith((".onnx", ".xml")))
        example = f', such as "{inside[0]}"' if inside else ""
        text = f"is a folder (directory). Pass the model file{example}."
        return None, sniff.unknown(Problem(text))
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            if status.st_size > SMALL:
                return None, sniff.examine(Unread(file))
            data = file.read()
    elif stat.S_ISFIFO(status.st_mode) and (data := _drain(path)):
        del stamps[origin]
    else:
        text = "is not a regular file. Read it yourself and pass the bytes."
        raise _error(path, Problem(text))
    return Blob.of(data), sniff.examine(data)


def _drain(pipe: str) -> bytes:
    """All that is written to a pipe; nothing if nobody has it open for writing."""
    flags = getattr(os, "O_NONBLOCK", 0)
    with open(pipe, "rb", opener=lambda path, given: os.open(path, given | flags)) as file:
        with contextlib.suppress(AttributeError, OSError):  # Windows' pipes block as they are
            getattr(os, "set_blocking")(file.fileno(), True)  # noqa: B009
        deadline = sync.deadline_in(_WAIT_FOR_WRITER)
        while not (data := file.read()) and not sync.passed(deadline):
            time.sleep(0.01)
        return data


def _label(path: str | None) -> str:
    return "given as bytes" if path is None else f'"{path}"'


def _error(path: str | None, problem: Problem) -> ModelLoadError:
    return also(ModelLoadError, f"The model {_label(path)} {problem.text}", *problem.raw)
