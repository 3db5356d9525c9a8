"""How far two honest devices can be expected to agree on each of a model's outputs.

Floats differ by rounding. An operator such as ArgMax turns the least rounding into a different
answer, so whatever follows one can't be held to a tolerance. This follows the data through the
graph to find out which outputs those are.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterable
from enum import IntFlag, auto
from typing import Literal, NamedTuple

from safeort._model.files.onnx_file import OnnxFile
from safeort._model.files.snapshot import Snapshot
from safeort._model.operators import BUILT_IN, RANDOM, Graph, Node

Arithmetic = Literal["full", "half", "quantised"]
Behaviour = Literal["exact", "rounded", "unstable", "random"]

_STEPS = re.compile(
    "ArgM[ai][xn]|TopK|Round|Floor|Ceil|Ceiling|Sign|Hardmax|(Less|Greater)(OrEqual|Equal)?"
    "|(Not)?Equal|NonZero|NonMaxSuppression|Unique|(Floor)?Mod|ThresholdedRelu|Shrink|OneHot"
    "|MaxUnpool|Binarizer|BeamSearch|GreedySearch|Q?MoE|DetectionOutput|Proposal|CTCGreedy.*"
)
_QUANTISED = re.compile("uantize|QLinear|Integer|NBits|Bnb4|QGemm|QAttention|QMoE")
_HALF = re.compile("b?float(16|8.*|6.*|4.*)")
_SMALL = 64  # bytes: a constant that is no larger is a setting, such as a scale, and not a weight
_DEEPEST = 50


class _Source(IntFlag):
    """What has led to a value."""

    NOTHING = 0
    DATA = auto()  # the contents of an input, and not just its shape
    FLOAT = auto()
    INEXACT = auto()  # a float input, or weights. A mask that is only cast to float is not
    STEP = auto()  # a jump that rounding can trigger
    CHANCE = auto()


_MEASURED = _Source.DATA | _Source.FLOAT | _Source.INEXACT


class Stability(NamedTuple):
    arithmetic: Arithmetic
    outputs: dict[str, Behaviour]
    otherwise: Behaviour = "rounded"

    def of(self, output: str) -> Behaviour:
        return self.outputs.get(output, self.otherwise)


def of(snapshot: Snapshot) -> Stability:
    if found := snapshot.read(OnnxFile.graph):
        return _Tracer(found[1]).trace(found[0])
    # In IR and in .ort files, only the words that occur say anything.
    text = bytes(snapshot.model.view())
    pattern = rb'type="(\w+)"' if snapshot.format == "ir" else rb"\0\0\0([A-Z]\w{3,40})\0"
    words = {word.decode() for word in re.findall(pattern, text)}
    arithmetic: Arithmetic = "full"
    if words & {"i8", "u8", "i4", "u4", "nf4"} or any(map(_QUANTISED.search, words)):
        arithmetic = "quantised"
    elif words & {"f16", "bf16"} or snapshot.format != "ir":  # which may well be half
        arithmetic = "half"
    if any(map(RANDOM.search, words)):
        return Stability(arithmetic, {}, "random")
    # Most models compare shapes and masks, so only a choice among values counts here.
    jumps = any(_STEPS.fullmatch(w) and not re.search("Equal|Less|Greater", w) for w in words)
    return Stability(arithmetic, {}, "unstable" if jumps else "rounded")


class _Tracer:
    def __init__(self, functions: dict[tuple[str, str], Graph]) -> None:
        self._functions = functions
        self._half = self._quantised = False

    def trace(self, graph: Graph) -> Stability:
        fed = {
            name: _Source.DATA | self._of_type(element, _SMALL + 1)
            for name, element in graph.inputs.items()
        }
        outputs = dict(zip(graph.outputs, map(_behaviour, self._graph(graph, fed, 0)), strict=True))
        return Stability(
            "quantised" if self._quantised else "half" if self._half else "full", outputs
        )

    def _of_type(self, element: str, size: int) -> _Source:
        self._half |= bool(_HALF.fullmatch(element))
        if re.search("int|bool|string", element):
            return _Source.NOTHING
        return _Source.FLOAT | (_Source.INEXACT if size > _SMALL else _Source.NOTHING)

    def _graph(self, graph: Graph, given: dict[str, _Source], depth: int) -> list[_Source]:
        known = given | {name: self._of_type(*each) for name, each in graph.constants.items()}
        for node in graph.nodes:
            known |= zip(node.outputs, self._node(node, known, depth), strict=False)
        return [known.get(name, _MEASURED) for name in graph.outputs]

    def _node(self, node: Node, known: dict[str, _Source], depth: int) -> list[_Source]:
        inputs = [known.get(name, _MEASURED) if name else _Source.NOTHING for name in node.inputs]
        function = self._functions.get((node.domain, node.operator))
        if function is not None and node.domain not in BUILT_IN and depth < _DEEPEST:
            return self._graph(
                function, dict(zip(function.inputs, inputs, strict=False)), depth + 1
            )
        found = _union(inputs)
        for body in node.graphs * (1 if node.operator == "If" else 2):  # a loop feeds itself
            inner = known | dict.fromkeys(body.inputs, found)
            found |= _union(self._graph(body, inner, depth + 1))
        name, made = node.operator, node.makes[0] and self._of_type(*node.makes)
        self._quantised |= bool(_QUANTISED.search(name))
        # CastLike takes the type of its second input.
        truncates = (inputs[-1] & _Source.FLOAT if name == "CastLike" else made) == _Source.NOTHING
        if (truncates or _STEPS.fullmatch(name)) and _MEASURED in found:
            found |= _Source.STEP
        if name in ("Shape", "Size"):
            found &= ~_MEASURED
        elif RANDOM.search(name) and (name != "Dropout" or len(node.inputs) > 2):
            found |= _Source.CHANCE
        elif node.domain not in ("", "ai.onnx") or _QUANTISED.search(name):
            found |= _Source.FLOAT | _Source.INEXACT  # it may keep weights of its own
        return [found | (made or _Source.NOTHING)] * len(node.outputs)


def _union(sources: Iterable[_Source]) -> _Source:
    return functools.reduce(operator.or_, sources, _Source.NOTHING)


def _behaviour(source: _Source) -> Behaviour:
    if _Source.CHANCE in source:
        return "random"
    if _Source.STEP in source:
        return "unstable"
    return "rounded" if _Source.FLOAT in source else "exact"
