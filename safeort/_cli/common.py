"""Arguments and inputs that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import textwrap
from collections.abc import Sequence

import numpy as np

from safeort._base import arguments
from safeort._devices import names
from safeort._model.signature import DTYPES, NodeArg, element_of
from safeort._model.values import (
    Array,
)

_PREFERENCE = "where to run, in order of preference, such as dml,cpu"


class UsageError(Exception):
    """The command line is at fault."""


def wrapped(lead: str, text: str) -> str:
    """As wide as the terminal, with the later lines under the start of `text`."""
    columns = max(60, shutil.get_terminal_size((100, 24)).columns - 1)
    hang = " " * len(lead)
    return textwrap.fill(text, columns, initial_indent=lead, subsequent_indent=hang) or lead


def _devices(text: str) -> list[str]:
    try:
        return [names.parse(name) for name in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def seconds(text: str) -> float | None:
    try:
        return arguments.seconds("it", float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds") from None


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='")
    return name, value


def _shape(text: str) -> tuple[str, list[int]]:
    name, sizes = assignment(text)
    with contextlib.suppress(ValueError):
        shape = [int(size) for size in sizes.lower().replace("x", ",").split(",")]
        if min(shape) >= 0:
            return name, shape
    raise argparse.ArgumentTypeError(
        f"{sizes!r} is not a shape. Give whole numbers, as in {name}=1,3,224,224"
    )


def add_device(parser: argparse.ArgumentParser, purpose: str = _PREFERENCE) -> None:
    parser.add_argument(
        "--device",
        type=_devices,
        action="extend",
        metavar="NAME[,NAME...]",
        help=purpose,
    )


def add_isolated(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--isolated", action="store_true", help="run in a worker process")
    parser.add_argument(
        "--isolated=auto",
        dest="isolated",
        action="store_const",
        const="auto",
        help="run in-process until a model has crashed a process on this machine",
    )


def add_model(
    parser: argparse.ArgumentParser, devices: str = _PREFERENCE, *, optional: bool = False
) -> None:
    kinds = "a .onnx, .ort or OpenVINO .xml file"
    parser.add_argument("model", nargs="?" if optional else None, metavar="MODEL", help=kinds)
    add_device(parser, devices)
    for flag, kind, value, purpose in (
        ("--input", assignment, "FILE.npy", "an input's value; the others are generated"),
        (
            "--shape",
            _shape,
            "N,N,...",
            "a generated input's shape; free dimensions are otherwise 1",
        ),
    ):
        parser.add_argument(flag, type=kind, action="append", metavar=f"NAME={value}", help=purpose)


def make_feed(inputs: Sequence[NodeArg], options: argparse.Namespace) -> dict[str, Array]:
    files, shapes = dict(options.input or ()), dict(options.shape or ())
    known = [each.name for each in inputs]
    for name in files | shapes:
        if name not in known:
            raise UsageError(
                f"The model has no input {name!r}, only {arguments.listing(known)}."
                + arguments.suggest(name, known)
            )
    return {
        each.name: _read(files[each.name])
        if each.name in files
        else _generate(each, shapes.get(each.name))
        for each in inputs
        if each.name in files or not each.type.startswith("optional")
    }


def shape_advice(inputs: Sequence[NodeArg], options: argparse.Namespace) -> list[str]:
    """A sentence for each input that `make_feed` can only guess the size of."""
    given, advice = dict(options.input or ()) | dict(options.shape or ()), []
    for port in inputs:
        if port.name not in given and not all(isinstance(size, int) for size in port.shape):
            declared = ", ".join("?" if size is None else str(size) for size in port.shape)
            guess = ",".join(map(str, _smallest(port)))
            advice.append(
                f"The input {port.name!r} has the shape [{declared}], and its open dimensions are "
                f"taken as 1. Pass --shape {port.name}={guess} with your real sizes in their place."
            )
    return advice


def _smallest(port: NodeArg) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in port.shape]


def _read(path: str) -> Array:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise UsageError(f'"{path}" can\'t be read: {error.strerror}.') from None
    except (ValueError, EOFError, MemoryError) as error:
        raise UsageError(f'"{path}" is not a plain array from numpy.save: {error}') from None


def _generate(port: NodeArg, given: list[int] | None) -> Array:
    dtype = DTYPES.get(element_of(port.type) or "")
    if dtype is None:
        raise UsageError(f"The input {port.name!r} is a {port.type}, which only Python can feed.")
    try:
        shape = given or _smallest(port)
        if dtype.kind in "fc":
            return np.asarray(np.random.default_rng(0).random(shape)).astype(dtype)
        # 1 is the likeliest to be a valid token, mask, length and divisor.
        return np.full(shape, "a" if dtype.hasobject else 1, dtype)
    except (ValueError, MemoryError) as error:
        raise UsageError(f"No input can be made for {port.name!r} in that shape: {error}") from None
