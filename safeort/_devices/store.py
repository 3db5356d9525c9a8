"""The cache folder: one small JSON file for each fact, so that writers never contend.

Whatever goes wrong with it is a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

_MAX_FILE = 1 << 20
_CLOCK_SKEW = 60

_unwritten: dict[str, str] = {}  # by path, for when the folder can't be written


def folder() -> str:
    if chosen := os.environ.get("SAFEORT_CACHE_DIR"):
        return os.path.expanduser(chosen)
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.join(os.path.expanduser(base), "safeort")


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def path_of(name: str) -> str:
    return os.path.join(folder(), name)


def paths(prefix: str) -> list[str]:
    """The files whose names begin with `prefix`."""
    found = set(_unwritten)
    with contextlib.suppress(OSError, ValueError):
        found.update(map(path_of, os.listdir(folder())))
    return sorted(path for path in found if path.startswith(path_of(prefix)))


def read(path: str) -> str | bytes:
    """The file's content, or nothing."""
    with contextlib.suppress(OSError, ValueError):
        if path not in _unwritten and os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(_MAX_FILE)
    return _unwritten.get(path, "")


def parse(content: str | bytes, version: int) -> tuple[dict[str, Any], float] | None:
    """A record of that version, and its age in seconds."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(content):
            case {"version": int(its), "time": float(written)} as record if its == version:
                age = time.time() - written
                return (record, age) if age >= -_CLOCK_SKEW else None
    return None


def write(path: str, version: int, fields: Mapping[str, object]) -> None:
    content = json.dumps({"version": version, "time": time.time(), **fields})
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with open(draft, "w", encoding="ascii") as file:
            file.write(content)
        os.replace(draft, path)
        _unwritten.pop(path, None)
    except (OSError, ValueError):
        _unwritten[path] = content
        remove(draft)


def remove(path: str) -> None:
    _unwritten.pop(path, None)
    with contextlib.suppress(OSError, ValueError):
        os.remove(path)


def older(prefix: str, seconds: float) -> list[str]:
    found = []
    for path in paths(prefix):
        with contextlib.suppress(OSError, ValueError):
            if time.time() - os.stat(path).st_mtime > seconds:
                found.append(path)
    return found
