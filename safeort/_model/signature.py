"""What a loaded model says about itself, as plain data that holds nothing native."""

import re
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]
Dimension = int | str | None

# ONNX's element types, by number.
_ELEMENTS = """
    undefined float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64
    complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4
    float4e2m1 float8e8m0 uint2 int2 float6e2m3 float6e3m2
"""
ELEMENT_NAMES = dict(enumerate(_ELEMENTS.split()))
# Only OpenVINO has these. Their numbers are negative, so that ONNX will never use them.
ELEMENT_NAMES |= {-1: "uint1", -2: "uint3", -3: "uint6", -4: "normalfloat4"}
ELEMENT_NUMBERS = {name: number for number, name in ELEMENT_NAMES.items()}

# The element types that numpy has.
DTYPES: dict[str, DType] = {
    name: np.dtype({"float": "float32", "string": "object"}.get(name, name))
    for number, name in ELEMENT_NAMES.items()
    if 1 <= number <= 15
}


def element_of(type_name: str) -> str | None:
    """The "float" of "tensor(float)"; None for anything but a tensor."""
    return type_name[7:-1] if type_name.startswith("tensor(") else None


def lenient(native: object, field: str) -> Any:
    """A field of onnxruntime's NodeArg or ModelMetadata. Its text need not be UTF-8."""
    try:
        return getattr(native, field)
    except UnicodeDecodeError as error:
        text = bytes(error.object).decode(errors="replace")
        return {"shape": [], "custom_metadata_map": {}}.get(field, text)


class Port(NamedTuple):
    """An input or output. `shape` is empty for a scalar and for an unknown rank alike."""

    name: str
    type: str
    shape: tuple[Dimension, ...]


class Signature(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    metadata: dict[str, Any]  # the fields of ModelMetadata


class Placement(NamedTuple):
    """Where a model really runs."""

    device: str
    providers: dict[str, dict[str, str]]  # in order of preference, each with its options
    stateful: bool = False  # runs change the model, so it can't be reloaded or duplicated
    concurrent: bool = True  # or else its calls take turns with all others of that kind
    cpu_operators: dict[str, int] | None = None  # those that an accelerator has left to the CPU

    @property
    def captures(self) -> bool:
        """Whether a provider records a run's commands, and replays them on the same memory."""
        return any(
            re.search("graph_?capture|(cuda|hip)_graph", key, re.IGNORECASE)
            for options in self.providers.values()
            for key, value in options.items()
            if str(value).lower() in ("1", "true")
        )


class NodeArg:
    """A copy of the description of one of a model's inputs or outputs.

    Attributes:
        name: Its name in feeds and in `output_names`.
        type: Such as "tensor(float)".
        shape: For each dimension, its size, its name, or None. It is empty for a scalar, and if the
            rank is unknown.
    """

    def __init__(self, name: str, type: str, shape: tuple[Dimension, ...]) -> None:
        self.name = name
        self.type = type
        self.shape: list[Any] = list(shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeArg) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape!r})"


class ModelMetadata:
    """A copy of a model's metadata.

    Attributes:
        producer_name: The tool that wrote the model.
        graph_name: The name of its main graph.
        domain: The namespace that its author gave it.
        description: The model's description.
        graph_description: Its main graph's description.
        version: The version that its author gave it.
        custom_metadata_map: The author's own keys and values.
    """

    def __init__(
        self,
        producer_name: str = "",
        graph_name: str = "",
        domain: str = "",
        description: str = "",
        graph_description: str = "",
        version: int = 2**63 - 1,  # what onnxruntime reports for a model with no version
        custom_metadata_map: dict[str, str] | None = None,
    ) -> None:
        self.producer_name = producer_name
        self.graph_name = graph_name
        self.domain = domain
        self.description = description
        self.graph_description = graph_description
        self.version = version
        self.custom_metadata_map = dict(custom_metadata_map or {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelMetadata) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.graph_name)

    def __repr__(self) -> str:
        return f"ModelMetadata({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


def difference(old: Signature, new: Signature) -> str | None:
    """How `new` would break callers of `old`. Renaming a free dimension changes nothing."""

    def comparable(ports: tuple[Port, ...]) -> list[Port]:
        return [
            port._replace(shape=tuple(d if isinstance(d, int) else None for d in port.shape))
            for port in ports
        ]

    def show(ports: tuple[Port, ...]) -> str:
        return ", ".join(f"{port.name}: {port.type}{list(port.shape)}" for port in ports)

    if set(comparable(old.inputs)) != set(comparable(new.inputs)):  # feeds go by name
        return f"its inputs are ({show(new.inputs)}), not ({show(old.inputs)})"
    if comparable(old.outputs) != comparable(new.outputs):  # results go by position
        return f"its outputs are ({show(new.outputs)}), not ({show(old.outputs)})"
    return None
