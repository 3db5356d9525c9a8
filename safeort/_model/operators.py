"""What a model's operators say about it."""

from __future__ import annotations

import re
from typing import NamedTuple

Operators = frozenset[tuple[str, str]]  # each with its domain

# The domains whose operators come with onnxruntime. Any other may hold somebody's own code.
BUILT_IN = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
RANDOM = re.compile("Random|Bernoulli|Multinomial|Dropout|Sampling")


class Node(NamedTuple):
    domain: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    graphs: list[Graph]  # such as the body of a loop
    makes: tuple[str, int]  # the element type that it casts to or holds, and the bytes it holds


class Graph(NamedTuple):
    inputs: dict[str, str]  # each with its element type
    constants: dict[str, tuple[str, int]]  # each with its element type and its size in bytes
    nodes: list[Node]
    outputs: list[str]


def is_random(operators: Operators) -> bool:
    return any(RANDOM.search(name) for _, name in operators)


def is_pure(operators: Operators | None) -> bool:
    """Whether a run is known to change nothing: no random state, and no code that we can't see."""
    if operators is None or is_random(operators):
        return False
    return all(domain in BUILT_IN and name != "EPContext" for domain, name in operators)
