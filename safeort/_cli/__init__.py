"""The `safeort` command."""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import warnings
from collections.abc import Sequence

from safeort._api import public  # noqa: F401 - which sets the package up
from safeort._base import VERSION
from safeort._cli import bench, doctor, execute, run
from safeort._cli.common import UsageError
from safeort.errors import SafeOrtError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="safeort",
        description="ONNX Runtime and OpenVINO sessions that can't take your application down.",
        epilog="Exit codes: 0 success, 1 a failure or a problem found, 2 wrong usage.",
    )
    parser.add_argument("--version", action="version", version=f"safeort {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {"doctor": doctor, "run": run, "bench": bench, "exec": execute}.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(command=module)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """`--isolated auto` means `--isolated=auto`, unless `auto` is the file or module to run."""
    parser = _parser()
    options, _ = parser.parse_known_args(words)
    # From the program's name on, the words are the program's own.
    ours = words[: len(words) - len(getattr(options, "program", ())) + 1]
    if not (os.path.isfile("auto") or getattr(options, "module", False)):
        for index, pair in enumerate(itertools.pairwise(ours)):
            if pair == ("--isolated", "auto"):
                return parser.parse_args([*words[:index], "--isolated=auto", *words[index + 2 :]])
    return parser.parse_args(words)


def _show_warning(message: object, *_: object, **__: object) -> None:
    print(f"safeort: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        if options.command is not execute:
            warnings.showwarning = _show_warning
            for stream in (sys.stdout, sys.stderr):  # a Windows pipe may not take every character
                getattr(stream, "reconfigure", dict)(errors="backslashreplace")
            return int(options.command.main(options))
        program = execute.prepare(options)
    except (UsageError, SafeOrtError) as error:
        print(f"safeort: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    program()  # whose exceptions and exit code are its own
    return 0
