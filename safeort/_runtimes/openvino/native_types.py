"""The parts of OpenVINO's objects that safeort passes around."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from safeort._model.values import Array


class Tensor:
    """Only ever a type. The objects are OpenVINO's own."""

    element_type: Any
    shape: Sequence[int]
    data: Array
    bytes_data: Array

    def __init__(self, element_type: object, shape: Sequence[int]) -> None: ...


class Variable(Protocol):
    name: str
    state: Tensor

    def reset(self) -> None: ...


class Request(Protocol):
    profiling_info: Sequence[Any]

    def get_output_tensor(self, index: int) -> Tensor: ...
    def query_state(self) -> list[Variable]: ...
    def infer(self, inputs: Mapping[int, Tensor], *, share_outputs: bool) -> object: ...
    def cancel(self) -> None: ...


class Graph(Protocol):
    """A model, whether compiled or not."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]


class Model(Graph, Protocol):
    def get_ops(self) -> Sequence[Any]: ...
    def get_friendly_name(self) -> str: ...
    def is_dynamic(self) -> bool: ...
    def reshape(self, shapes: Mapping[str, list[int]]) -> None: ...


class Compiled(Graph, Protocol):
    def create_infer_request(self) -> Request: ...
    def get_property(self, name: str) -> Any: ...


class Core(Protocol):
    def read_model(self, model: object, weights: object = ..., config: object = ...) -> Model: ...
    def compile_model(self, model: Model, device: str, config: object) -> Compiled: ...
    def import_model(self, stream: object, device: str, config: object) -> Compiled: ...
