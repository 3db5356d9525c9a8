"""The probe's model, y = Relu(x @ w + b) @ m, and its right answer.

Every number in it is a small integer, so even half precision must get it exactly. The last product
can be a Conv, which on CUDA tries cuDNN, a library that the user's model may well do without.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from safeort._model.files.onnx_file import varint
from safeort._model.recipe import Plan, Recipe
from safeort._model.settings import Settings
from safeort._model.values import Array


def _pattern(shape: tuple[int, ...], step: int, span: int) -> Array:
    numbers = np.arange(np.prod(shape)) * step % 17 % span - span // 2
    return np.asarray(numbers, np.float32).reshape(shape)


_X = _pattern((32, 4), 7, 5)
_W = _pattern((4, 8), 5, 3)
_B = _pattern((8,), 3, 3)
_M = _pattern((8, 8), 11, 3)

FEED = {"x": _X}
ANSWER = np.maximum(_X @ _W + _B, 0) @ _M


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    out = b""
    for number, value in fields:
        if isinstance(value, int):
            out += varint(number << 3) + varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            out += varint(number << 3 | 2) + varint(len(data)) + data
    return out


def model(conv: bool = False) -> bytes:
    """The model as ONNX. The field numbers are those of onnx.proto."""

    def node(kind: str, output: str, *inputs: str) -> tuple[int, bytes]:
        return 1, _message(*((1, name) for name in inputs), (2, output), (4, kind))

    def constant(name: str, array: Array) -> tuple[int, bytes]:
        sizes = ((1, size) for size in array.shape)
        kind, code = (1, "<f4") if array.dtype.kind == "f" else (7, "<i8")
        return 5, _message(*sizes, (2, kind), (8, name), (9, array.astype(code).tobytes()))

    def port(field: int, name: str, array: Array) -> tuple[int, bytes]:
        shape = _message(*((1, _message((1, size))) for size in array.shape))
        return field, _message((1, name), (2, _message((1, _message((1, 1), (2, shape))))))

    product = [node("MatMul", "y", "r", "m"), constant("m", _M)]
    if conv:  # each row is an image of one pixel
        product = [
            node("Unsqueeze", "images", "r", "axes"),
            node("Conv", "filtered", "images", "m"),
            node("Flatten", "y", "filtered"),
            constant("axes", np.array([2, 3])),
            constant("m", _M.T[..., None, None]),
        ]
    graph = _message(
        node("Gemm", "c", "x", "w", "b"),
        node("Relu", "r", "c"),
        *product,
        (2, "safeort-probe"),
        constant("w", _W),
        constant("b", _B),
        port(11, "x", _X),
        port(12, "y", ANSWER),
    )
    return _message((1, 7), (7, graph), (8, _message((2, 13))))


def recipe(entries: dict[str, str], conv: bool = False) -> Recipe:
    return Recipe.capture(model(conv), Plan(Settings({}, entries)))


def mistake(results: Sequence[object]) -> str | None:
    """What is wrong with a device's results, if anything."""
    result = results[0] if len(results) == 1 else None
    if not isinstance(result, np.ndarray) or result.shape != ANSWER.shape:
        return "it returned wrong numbers: a result of the wrong shape"
    wrong = ~(np.abs(result - ANSWER) <= 0.1)  # which counts NaN as wrong
    if wrong.any():
        got, right = result[wrong][0], ANSWER[wrong][0]
        return (
            f"it returned wrong numbers: {wrong.sum()} of {wrong.size} in a test model, such as "
            f"{got:g} for {right:g}"
        )
    return None
