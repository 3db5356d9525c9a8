"""The command and environment that start a worker."""

from __future__ import annotations

import json
import os
import sys
from typing import NamedTuple

from safeort._base import vendors
from safeort._model.files.sources import working_folder
from safeort._workers import interpreter

MARKER = "SAFEORT_WORKER"

# The worker takes the host's search path, and the host's very copy of each package that matters.
_BOOTSTRAP = f"""
import json, os, sys
from importlib.machinery import PathFinder
config = json.loads(os.environ[{MARKER!r}])
sys.path[:] = config["path"]
class Pinned:
    @staticmethod
    def find_spec(name, path=None, target=None):
        folder = config["pinned"].get(name)
        return PathFinder.find_spec(name, [folder]) if folder else None
sys.meta_path.insert(0, Pinned)
from safeort._workers.worker.server import main
main()
"""


class Launch(NamedTuple):
    """What the first worker was started from, so that its replacements can be too."""

    command: list[str]
    variables: dict[str, str]
    path: list[str]
    pinned: dict[str, str]
    folder: str | None

    @classmethod
    def capture(cls) -> Launch:
        pinned: dict[str, str] = {
            name: os.path.dirname(os.path.dirname(origin))
            for name in ("safeort", "numpy", "onnxruntime", "openvino")
            if name in sys.modules and (origin := vendors.location(name))
        }
        return cls(command(), _variables(), search_path(), pinned, working_folder())

    def environment(self, extra: dict[str, str], **config: object) -> dict[str, str]:
        """`config` is for the worker's first lines, before it can be sent anything."""
        config |= {"path": self.path, "pinned": self.pinned, "folder": self.folder}
        return self.variables | extra | {MARKER: json.dumps(config)}


def command() -> list[str]:
    if interpreter.frozen():
        if MARKER in os.environ:
            os._exit(interpreter.FORGOT_FREEZE_SUPPORT)  # else every worker would start a worker
        return [interpreter.executable()]
    flags = ["-P", "-u"] + ["-s"] * sys.flags.no_user_site + ["-X", "utf8"] * sys.flags.utf8_mode
    flags += ["-B"] * sys.dont_write_bytecode + ["-E"] * sys.flags.ignore_environment
    return [interpreter.executable(), *flags, "-c", f"exec({_BOOTSTRAP!r})"]


def _variables() -> dict[str, str]:
    dropped = {"PYTHONPATH", "PYTHONINSPECT", "PYTHONWARNINGS"}
    home = os.environ.get("PYTHONHOME", "").partition(os.pathsep)[0]
    if home and os.path.realpath(home) != os.path.realpath(sys.base_prefix):
        dropped.add("PYTHONHOME")  # it was set for some other program
    variables = {key: value for key, value in os.environ.items() if key not in dropped}
    variables["OPENBLAS_NUM_THREADS"] = "1"  # or numpy starts a thread for each core, in vain
    return vendors.TELEMETRY_OFF | variables | interpreter.variables()


def search_path() -> list[str]:
    """The host's, but with the working directory last, where it can shadow nothing."""
    if (folder := working_folder()) is None:
        return [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return sorted(entries, key=lambda entry: os.path.realpath(entry) == os.path.realpath(folder))
