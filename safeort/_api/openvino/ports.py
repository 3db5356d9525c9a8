"""A compiled model's inputs and outputs, and the results that they address."""

from __future__ import annotations

import operator
from typing import Any, TypedDict

from safeort._api.openvino.base import invalid
from safeort._api.openvino.native import NativePort, OVDict
from safeort._base import arguments, vendors
from safeort._model.signature import Port
from safeort._model.values import Array
from safeort._runtimes.openvino import properties, tensors


class Description(TypedDict):
    """A port, as a backend describes it."""

    names: list[str]
    type: str
    shape: str
    layout: str | None
    node: str  # the friendly name of its node
    source: str  # and that of the node which feeds it


class Ports:
    """The inputs, or the outputs.

    Each is a real port of a graph that computes nothing, since the compiled model may be elsewhere.
    """

    def __init__(self, kind: str, described: list[Description], declared: tuple[Port, ...]) -> None:
        self.kind = kind
        self.declared = declared  # as the backend knows them
        self.natives = [_port(kind, each) for each in described]
        self.types = [port.get_element_type() for port in self.natives]
        self.shapes = [port.get_partial_shape() for port in self.natives]
        self.elements = list(map(tensors.element_of, self.natives))
        self.last_good_shapes: list[object] = [port.shape for port in declared]
        self.names: dict[str, int] = {}
        for index, each in enumerate(described):
            for name in each["names"]:
                self.names.setdefault(name, index)
        self._places = {port: index for index, port in enumerate(self.natives)}

    def find(self, key: Any) -> int | None:
        """`key` is a name, an index or a port, which may be one of the uncompiled model's."""
        if isinstance(key, str):
            return self.names.get(key)
        if hasattr(key, "get_partial_shape") and hasattr(key, "get_names"):
            if type(key) is type(next(iter(self.natives), None)) and key in self._places:
                return self._places[key]
            return next((self.names[name] for name in key.get_names() if name in self.names), None)
        try:
            index = operator.index(key)
        except TypeError:
            message = f"An {self.kind} is addressed by name, index or port, not by {key!r:.100}."
            theirs = f"Incompatible key type for {self.kind}: {key!s:.100}"
            raise invalid(message, "TypeError", theirs=theirs) from None
        return index if 0 <= index < len(self.natives) else None

    def index(self, key: object = None) -> int:
        """Without a key, that of the only one."""
        if key is None and len(self.natives) != 1:
            node = "parameter" if self.kind == "input" else "result"
            raise invalid(
                f"Say which {self.kind}: the model has {len(self.natives)}. {self.hint()}",
                theirs=f"It must be called on a function with exactly one {node}.",
            )
        found = 0 if key is None else self.find(key)
        if found is None:
            raise invalid(
                f"The model has no {self.kind} {key!r:.100}. {self.hint(key)}",
                *["TypeError"] if isinstance(key, int) and key < 0 else [],
                theirs=not_found(self.kind, key),
            )
        return found

    def hint(self, key: object = None) -> str:
        names = arguments.listing([port.name for port in self.declared])
        close = arguments.suggest(key, self.names) if isinstance(key, str) else ""
        return f"Its {self.kind}s are {names}.{close}"


class Results(OVDict):  # type: ignore[misc]
    """OpenVINO's `OVDict`, for our ports."""

    __slots__ = ("_arrays", "_ports")

    def __init__(self, ports: Ports, arrays: list[Array]) -> None:
        super().__init__(dict(zip(ports.natives, arrays, strict=True)))
        self._ports, self._arrays = ports, arrays

    def __getitem__(self, key: object) -> Array:
        if type(key) is int and -len(self._arrays) <= key < 0:
            return self._arrays[key]
        index = self._ports.find(key)
        if index is None:
            raise KeyError(key)
        return self._arrays[index]


def not_found(kind: str, key: object) -> str:
    """OpenVINO's words for a port that doesn't exist."""
    if not isinstance(key, str):
        return f"{kind.title()} port for index {key!s:.100} was not found!"
    of_a_request = f"Port for tensor name {key:.100} was not found."
    return f"{of_a_request} {kind.title()} for tensor name '{key:.100}' is not found."


class ConstOutput(vendors.openvino().Output):  # type: ignore[misc]
    """An `Output` that `isinstance` takes for an `openvino.ConstOutput`, whose methods it has.

    Only a model that was compiled in this process can give a real one.
    """

    __slots__ = ()
    __class__ = property(lambda _: vendors.openvino().ConstOutput)


def _port(kind: str, described: Description) -> NativePort:
    ov = vendors.openvino()
    element = properties.element_type(described["type"])
    node = ov.op.Parameter(element, ov.PartialShape(described["shape"]))
    node.set_friendly_name(described["source"])
    if kind == "output":
        node = ov.op.Result(node.output(0))
    node.set_friendly_name(described["node"])
    node.output(0).set_names(set(described["names"]))
    if described["layout"] is not None:
        node.set_layout(ov.Layout(described["layout"]))
    port: NativePort = node.output(0)
    port.__class__ = ConstOutput
    return port
