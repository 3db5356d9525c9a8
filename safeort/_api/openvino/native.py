"""The parts of OpenVINO's own classes that safeort uses, declared for the type checker."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from safeort._base import vendors

OVDict = vendors.openvino().utils.data_helpers.OVDict


class ElementType(Protocol):
    def get_type_name(self) -> str: ...


class Dimension(Protocol):
    is_static: bool

    def get_length(self) -> int: ...


class PartialShape(Protocol):
    is_static: bool
    rank: Dimension

    def __iter__(self) -> Iterator[Dimension]: ...


class NativePort(Protocol):
    def get_element_type(self) -> ElementType: ...
    def get_partial_shape(self) -> PartialShape: ...


if TYPE_CHECKING:
    from safeort._runtimes.openvino.native_types import Tensor as Tensor
else:
    Tensor = vendors.openvino().Tensor
