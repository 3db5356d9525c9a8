"""A snapshot of an `openvino.Model`, which has no file to copy.

It holds a clone, and turns that into IR only when something asks for its bytes: a worker, say, or
a pickle. OpenVINO writes IR only to paths, so on Linux it is given paths that lead to memory.

IR drops or reinterprets the runtime information that a program sets, such as an affinity, and
renames tensors that share a name. So those travel in a note, which `restore` applies again.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from safeort._base import sync, vendors
from safeort._base.raw_errors import also
from safeort._model.files.blob import Blob, scratch_folder
from safeort._model.files.snapshot import Snapshot
from safeort._system.descriptors import Descriptor
from safeort.errors import ModelLoadError

_HAS_MEMORY_FILES = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")
_NOTE = "safeort_note_1"  # pickles hold it, so a new form needs a new name


def is_model(value: object) -> bool:
    """Without importing OpenVINO, or touching it while another thread is doing that."""
    return any(
        cls.__name__ == "Model" and cls.__module__.partition(".")[0] == "openvino"
        for cls in type(value).__mro__
    )


def capture(model: object, *, copy_weights: bool) -> Snapshot:
    """A clone shares its weights with `model`, which may have mapped them from a file."""
    frozen = _Frozen(_clone(model))
    if copy_weights and _HAS_MEMORY_FILES:
        frozen.blobs()
    return Snapshot("ir", _Part(frozen, 0), _Part(frozen, 1), {}, False, None, {})


def native(snapshot: Snapshot) -> Any:
    """A clone of the model that `snapshot` was taken from, or None if it must be read."""
    model = snapshot.model.frozen.model if isinstance(snapshot.model, _Part) else None
    return None if model is None else model.clone()


def serialize(model: object) -> tuple[Blob, Blob]:
    """The XML and the weights. Whoever reads them must call `restore`."""
    import tempfile

    model = _with_note(model)
    in_memory = sys.platform == "linux" and _HAS_MEMORY_FILES
    # The links take no room, so they can go where a container always lets us write.
    parent = "/dev/shm" if in_memory and os.access("/dev/shm", os.W_OK) else scratch_folder()
    with tempfile.TemporaryDirectory(prefix="safeort-", dir=parent) as folder:
        paths = [os.path.join(folder, name) for name in ("model.xml", "model.bin")]
        files: list[Descriptor] = []
        if sys.platform == "linux" and in_memory:
            for path in paths:
                files.append(Descriptor(os.memfd_create, "safeort-model"))
                os.symlink(f"/proc/self/fd/{files[-1].fileno()}", path)
        vendors.openvino().serialize(model, *paths)
        xml, weights = map(_adopt, files) if files else map(_read, paths)
    return xml, weights


def restore(model: Any) -> Any:
    """`model`, which has just been read, as it was when it was given to `serialize`."""
    if not model.has_rt_info(_NOTE):
        return model
    note = json.loads(model.get_rt_info(_NOTE).astype(str))
    del model.get_rt_info()[_NOTE]
    for op in _operations(model):
        if (entry := note.get(op.get_friendly_name().rpartition("#")[2])) is None:
            continue
        name, info, outputs = entry
        op.set_friendly_name(name)
        _put_info(op, info)
        for port, (names, info) in zip(op.outputs(), outputs, strict=False):
            if port.get_names() != set(names):
                port.get_tensor().set_names(set(names))
            _put_info(port, info)
    return model


def _clone(model: Any) -> Any:
    wrapper, clone = vendors.openvino().Model, model.clone()
    return clone if isinstance(clone, wrapper) else wrapper(clone)


def _with_note(model: object) -> object:
    """A clone, in which each operation's name ends with the number of its entry in the note."""
    model, note = _clone(model), {}
    for number, op in enumerate(_operations(model)):
        name = op.get_friendly_name()
        outputs = [(sorted(port.get_names()), _take_info(port)) for port in op.outputs()]
        note[number] = name, _take_info(op), outputs
        op.set_friendly_name(f"{name}#{number}")
    model.set_rt_info(json.dumps(note), _NOTE)
    return model


def _operations(model: Any) -> Iterator[Any]:
    """Those in the bodies of loops and conditions too."""
    for op in model.get_ordered_ops():
        yield op
        if hasattr(op, "get_then_body"):
            yield from _operations(op.get_then_body())
            yield from _operations(op.get_else_body())
        elif hasattr(op, "get_function"):
            yield from _operations(op.get_function())


def _take_info(holder: Any) -> dict[str, Any]:
    """Remove and return the plain values. The others are OpenVINO's own, which IR knows."""
    info, taken = holder.get_rt_info(), {}
    for key in list(info):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Python can't see it
            value = info[key]
            if type(value := getattr(value, "value", value)) in (str, bool, int, float):
                taken[key] = value
                del info[key]
    return taken


def _put_info(holder: Any, info: dict[str, Any]) -> None:
    for key, value in info.items():
        holder.get_rt_info()[key] = value


def _adopt(file: Descriptor) -> Blob:
    return Blob(file) if os.fstat(file.fileno()).st_size else Blob()


def _read(path: str) -> Blob:
    with open(path, "rb") as file:
        return Blob(file.read())


class _Frozen:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._blobs: tuple[Blob, Blob] | None = None
        self._lock = sync.Lock()

    def blobs(self) -> tuple[Blob, Blob]:
        with self._lock:
            if self._blobs is None:
                try:
                    self._blobs = serialize(self.model)
                except (RuntimeError, OSError) as error:
                    message = f"The openvino.Model can't be turned into IR: {error}"
                    raise also(ModelLoadError, message, "RuntimeError") from error
                written_in_python = vendors.openvino().Op  # IR can't stand in for these
                if not any(isinstance(op, written_in_python) for op in self.model.get_ops()):
                    self.model = None
            return self._blobs


class _Part(Blob):
    """Stands for one of the two blobs, which exist from the first time that it is looked at."""

    def __init__(self, frozen: _Frozen, index: int) -> None:
        self.frozen, self.index = frozen, index

    def __getattribute__(self, name: str) -> object:
        if name in ("frozen", "index") or name.startswith("__"):
            return object.__getattribute__(self, name)
        return getattr(self.frozen.blobs()[self.index], name)
