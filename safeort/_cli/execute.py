"""Run an unmodified Python program with its inference made safe."""

from __future__ import annotations

import argparse
import importlib.util
import os
import pkgutil
import re
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any

from safeort._cli import advice, common, everywhere
from safeort.errors import ModelLoadError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    common.add_isolated(parser)
    parser.add_argument(
        "--workers", type=int, metavar="N", help="how many workers; implies --isolated"
    )
    parser.add_argument(
        "--retries", type=int, metavar="N", help="repeats after a crash; implies --isolated"
    )
    common.add_device(parser)
    parser.add_argument("--verify", action="store_true", help="check each device against the CPU")
    parser.add_argument(
        "--choose", type=str.lower, choices=("first", "fastest"), help="which device serves"
    )
    parser.add_argument(
        "--start-on", metavar="NAME", help="a device that serves until a better one is ready"
    )
    parser.add_argument("--timeout", type=common.seconds, metavar="SECONDS", help="for each run")
    parser.add_argument(
        "--openvino", action="store_true", help="protect OpenVINO's own API, such as Core, too"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, by its name")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    pool = parser.add_argument_group("a shared pool", "Each of these implies --pool.")
    pool.add_argument("--pool", action="store_true", help="all sessions share the same workers")
    pool.add_argument(
        "--priority", type=str.lower, choices=("low", "normal"), help="the workers' CPU priority"
    )
    pool.add_argument(
        "--max-memory", type=_size, metavar="SIZE", help="replace a worker above this, such as 2G"
    )
    pool.add_argument(
        "--variable",
        type=common.assignment,
        action="append",
        metavar="NAME=VALUE",
        help="an environment variable for the workers",
    )
    pool.add_argument(
        "--initializer",
        type=_function,
        metavar="MODULE:FUNCTION",
        help="each worker calls it first",
    )
    pool.add_argument(
        "--dump-dir", type=os.path.abspath, metavar="FOLDER", help="for minidumps, on Windows"
    )


def _size(text: str) -> int:
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper()):
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
    raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500M or 2G")


def _function(text: str) -> str:
    if re.fullmatch(r"\w+(\.\w+)*[.:]\w+(\.\w+)*", text):
        return text
    raise argparse.ArgumentTypeError(f"{text!r} is not MODULE:FUNCTION, such as hooks:start")


def prepare(options: argparse.Namespace) -> Callable[[], object]:
    """Set the process up as `python` would have, and return what runs the program."""
    command = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not command:
        raise common.UsageError("Name a script, or a module with -m.")
    program = command[0]
    if not options.module and not os.path.exists(program):
        raise common.UsageError(f'The script "{program}" does not exist.')
    sys.argv[:] = command
    # A folder or a zip file has an importer, and a script has none.
    bundle = None if options.module else pkgutil.get_importer(os.path.abspath(program))
    if bundle is not None:
        sys.path[: 0 if sys.flags.safe_path else 1] = [os.path.abspath(program)]
    elif not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if options.module else os.path.dirname(os.path.realpath(program))
    settings = _settings(options)
    watcher = advice.ChurnWatcher() if settings["isolated"] is True else None
    sys.meta_path.insert(0, advice.ImportWatcher())
    try:
        everywhere.install(settings, on_event=watcher)
    except ValueError as error:
        raise common.UsageError(str(error)) from None
    except ModelLoadError:
        if options.initializer:
            _blame_the_name(options.initializer)
        raise
    spec = None
    if options.module:
        spec = _find_module(program)
        sys.argv[0] = spec.origin or program
    elif bundle is not None and not ((spec := bundle.find_spec("__main__")) and spec.loader):
        raise common.UsageError(f'"{program}" has no __main__.py to run.')
    return _as_main(program, spec)


def _as_main(program: str, spec: ModuleSpec | None) -> Callable[[], None]:
    """Not runpy, which takes `__main__` away again while the program's threads still need it."""
    loader: Any = spec.loader if spec else SourceFileLoader("__main__", os.path.abspath(program))
    try:
        if spec:
            code = loader.get_code(spec.name)
        else:
            code = loader.source_to_code(loader.get_data(loader.path), loader.path)
    except OSError as error:
        raise common.UsageError(f'"{program}" can\'t be read: {error.strerror}.') from None
    if code is None:
        raise common.UsageError(f"The module {program!r} has no Python code to run.")
    main = types.ModuleType("__main__")
    vars(main).update(__spec__=spec, __loader__=loader, __package__=spec and spec.parent)
    main.__file__ = spec.origin if spec else loader.path

    def run() -> None:
        sys.modules["__main__"] = main
        exec(code, vars(main))

    return run


def _blame_the_name(name: str) -> None:
    """After an initializer has failed in a worker. Only then is it imported in this process."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise common.UsageError(f"The initializer {name} can't be found: {error}") from None
    except Exception:
        return  # its own code is at fault, and the worker's traceback says where
    if not callable(found):
        raise common.UsageError(f"The initializer {name} is not a function.")


def _settings(options: argparse.Namespace) -> dict[str, object]:
    names = ("device", "choose", "start_on", "timeout", "workers", "retries")
    settings = {name: value for name in names if (value := getattr(options, name)) is not None}
    settings |= {"openvino": options.openvino, "verify": options.verify}
    pool = {
        "variables": options.variable and dict(options.variable),
        **{n: getattr(options, n) for n in ("initializer", "priority", "max_memory", "dump_dir")},
    }
    pooled = options.pool or any(value is not None for value in pool.values())
    if options.isolated == "auto" and (pooled or "workers" in settings):
        raise common.UsageError("--isolated=auto can't be combined with --workers or a pool.")
    if pooled:
        pool["size"] = settings.pop("workers", 1)
    implied = "workers" in settings or bool(options.retries)
    return settings | {"isolated": pool if pooled else options.isolated or implied}


def _find_module(name: str) -> ModuleSpec:
    if name.startswith("."):
        raise common.UsageError(f"-m takes a module's full name, not {name!r}.")
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        spec = None
    if spec is None:
        raise common.UsageError(f"There is no module named {name!r}.")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")
