"""Compiling through OpenVINO's cache, which trusts a damaged entry and then computes wrongly.

Each model has a folder of its own inside CACHE_DIR, so that a load checks only its own entries.
Beside each entry lies its seal, a checksum taken when it was written.
"""

from __future__ import annotations

import contextlib
import json
import zlib
from pathlib import Path

from safeort._model.files.snapshot import stamp
from safeort._runtimes.openvino.native_types import (
    Compiled,
    Core,
    Model,
)

_VERSION = 1


def compile_model(
    core: Core, model: Model, device: str, properties: dict[str, object], identity: str
) -> Compiled:
    """`core.compile_model`, for `properties` with a CACHE_DIR. Equal models share an `identity`."""
    folder = Path(str(properties["CACHE_DIR"]), identity)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for entry in folder.glob("*.blob"):
            if not _intact(entry):
                _discard(entry)
        before = {entry: stamp(str(entry)) for entry in folder.glob("*.blob")}
    except OSError:  # a cache that can't be mended is better left alone
        return core.compile_model(model, device, properties | {"CACHE_DIR": ""})
    compiled = core.compile_model(model, device, properties | {"CACHE_DIR": str(folder)})
    for entry in folder.glob("*.blob"):
        if stamp(str(entry)) != before.get(entry):
            with contextlib.suppress(OSError):  # unsealed, it will be compiled again
                entry.with_suffix(".seal").write_text(json.dumps(_seal(entry)))
    return compiled


def _seal(entry: Path) -> dict[str, int]:
    checksum = 0
    with entry.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
        return {"version": _VERSION, "size": file.tell(), "crc32": checksum}


def _intact(entry: Path) -> bool:
    try:
        return bool(json.loads(entry.with_suffix(".seal").read_bytes()) == _seal(entry))
    except (OSError, ValueError):
        return False


def _discard(entry: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another process got there first
        entry.chmod(0o600)  # OpenVINO makes it read-only, and then Windows won't remove it
        entry.unlink()
