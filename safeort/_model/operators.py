"""What a model's operators say about it."""

import re

Operators = frozenset[tuple[str, str]]  # each with its domain

# The domains whose operators come with onnxruntime. Any other may hold somebody's own code.
BUILT_IN = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
_RANDOM = re.compile("Random|Bernoulli|Multinomial|Dropout|Sampling")


def is_random(operators: Operators) -> bool:
    return any(_RANDOM.search(name) for _, name in operators)


def is_pure(operators: Operators | None) -> bool:
    """Whether a run is known to change nothing: no random state, and no code that we can't see."""
    if operators is None or is_random(operators):
        return False
    return all(domain in BUILT_IN and name != "EPContext" for domain, name in operators)
