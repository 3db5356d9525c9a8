"""The folder of minidumps, in which only the newest are kept."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable
from typing import BinaryIO

MOST_DUMPS = 10

_OURS = r"safeort-\d{8}-\d{6}-[\da-f]{8}\.dmp"


def save(folder: str, write: Callable[[BinaryIO], None]) -> str:
    """The path of a new file that `write` has filled. If that raises, no file is left."""
    os.makedirs(folder, exist_ok=True)
    moment = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    path = os.path.join(folder, f"safeort-{moment}-{os.urandom(4).hex()}.dmp")
    try:
        with open(path, "xb") as file:
            write(file)
    except BaseException:
        _remove(path)
        raise
    names = sorted(name for name in os.listdir(folder) if re.fullmatch(_OURS, name))
    others = [name for name in names if name != os.path.basename(path)]
    for name in others[: 1 - MOST_DUMPS]:
        _remove(os.path.join(folder, name))
    return path


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):  # it is open elsewhere, or has gone already
        os.remove(path)
