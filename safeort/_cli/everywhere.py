"""`install()` for this process and for the children that multiprocessing starts from it.

A child of `spawn` or `forkserver` is a new interpreter, which must install before it imports the
program. multiprocessing has no hook that early, so the code on its command line gets a prefix.
"""

from __future__ import annotations

import functools
import json
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from safeort._api import installing
from safeort._api.pool import WorkerPool

_PREFIX = "import sys; sys.path[:] = {!r}; import {} as _safeort; _safeort.resume({!r}); "


class _ChildsPool(WorkerPool):
    _safeort_eager = False  # a fork server makes no session, and many other children make none


def install(
    settings: dict[str, Any], pool_class: type[WorkerPool] = WorkerPool, **here: Any
) -> None:
    """`settings` are `install()`'s keywords, as plain data. A pool is given as its keywords.
    Those in `here` are for this process alone."""
    from multiprocessing import spawn, util

    keywords = settings | here
    if isinstance(pool := settings["isolated"], dict):
        given: dict[str, Any] = dict(pool)
        if named := given["initializer"]:
            given["initializer"] = functools.partial(_call, named)
        keywords["isolated"] = pool_class(**given)
    installing.install(**keywords)
    prefix = _PREFIX.format(list(map(str, sys.path)), __name__, json.dumps(settings))

    def covered(command: Sequence[str], module: str) -> list[str]:
        mark = f"from multiprocessing.{module} import "
        return [
            prefix + word if isinstance(word, str) and mark in word else word for word in command
        ]

    command_line = spawn.get_command_line
    vars(spawn)["get_command_line"] = lambda **link: covered(command_line(**link), "spawn")
    if sys.platform != "win32":
        start = util.spawnv_passfds
        vars(util)["spawnv_passfds"] = lambda path, command, descriptors: start(
            path, covered(command, "forkserver"), descriptors
        )


def resume(settings: str) -> None:
    install(json.loads(settings), _ChildsPool)


def _call(name: str) -> None:
    pkgutil.resolve_name(name)()
