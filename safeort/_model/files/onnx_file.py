"""Reads the little of an ONNX file that safeort needs, skipping over the weights.

The `onnx` package would parse, and so copy, the whole model, and would bring protobuf with it.
The field numbers are those of onnx.proto.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import IO

from safeort._model.operators import BUILT_IN, Graph, Node, Operators
from safeort._model.signature import ELEMENT_NAMES, Dimension, Port, Signature, element_of

Span = tuple[int, int]

# For each message, the fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_TYPED_DATA = {4, 5, 6, 7, 10, 11}  # a tensor's fields that hold its elements one by one
_MAX_DEPTH = 100  # protobuf's own limit
_MAX_FIELDS = 200_000  # of the model itself. Much plain text is valid protobuf, in tiny fields.
_SEARCHABLE = 1 << 16  # up to this size, searching for a word is quicker than parsing


class MalformedError(ValueError):
    """The bytes are not an ONNX model."""


class CutOffError(MalformedError):
    """The bytes stop in the middle of a field."""


class Unread:
    """An open file, sliced like bytes. A mapping would crash us if the file were cut meanwhile."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        self._file.seek(part.start or 0)
        return self._file.read(part.stop - (part.start or 0))


Data = bytes | memoryview | Unread


class OnnxFile:
    def __init__(self, data: Data) -> None:
        self._data = data
        self._whole = (0, len(data))
        self.needs: dict[str, int] = {}  # each file that the model refers to, and its least size
        self.nested = False  # whether anything but the main graph's initializers refers to one
        self.contexts: set[str] = set()  # those of the files that a provider compiled
        self.has_opset = False

    def check(self) -> None:
        """Raise MalformedError unless this looks like a whole model; find the files it needs."""
        present = set()
        for count, (number, value) in enumerate(self._fields(self._whole)):
            if count > _MAX_FIELDS:
                raise MalformedError("it has too many fields")
            if isinstance(value, tuple):
                present.add(number)
        if 7 not in present:
            raise CutOffError("it has no graph")
        self._search("model", self._whole, 0)
        self.has_opset = 8 in present

    def inlined(self, content: Callable[[str], memoryview | None]) -> bytes:
        """The model with its external weights inside. `content` gives each file's."""
        return b"".join(self._inline("model", self._whole, content))

    def opsets(self) -> dict[str, int]:
        """The version of each operator set, with "" for the standard one."""
        found = {self._text(e, 1): self._number(e, 2) or 0 for e in self._all(self._whole, 8)}
        return {"" if name == "ai.onnx" else name: version for name, version in found.items()}

    def operators(self) -> Operators:
        """Those of every graph and function, but not the calls of the model's own functions."""
        found: set[tuple[str, str]] = set()
        self._collect("model", self._whole, found)
        own = {(self._text(each, 10), self._text(each, 1)) for each in self._all(self._whole, 25)}
        # In a domain of the runtime's own, its operator of that name would be used instead.
        return frozenset(found - {each for each in own if each[0] not in BUILT_IN})

    def _collect(self, kind: str, span: Span, found: set[tuple[str, str]]) -> None:
        names = {4: "", 7: ""}  # a node's operator and its domain
        for number, value, _, _ in self._records(span):
            if isinstance(value, tuple):
                if kind == "node" and number in names:
                    names[number] = self._bytes(value).decode(errors="replace")
                elif _CHILDREN[kind].get(number, "tensor") not in ("tensor", "sparse"):
                    self._collect(_CHILDREN[kind][number], value, found)
        if kind == "node":
            found.add((names[7], names[4]))

    def graph(self) -> tuple[Graph, dict[tuple[str, str], Graph]]:
        """The main graph, and the model's own functions by domain and name."""
        functions = {
            (self._text(each, 10), self._text(each, 1)): Graph(
                dict.fromkeys(self._texts(each, 4), ""),
                {},
                [self._node(node) for node in self._all(each, 7)],
                self._texts(each, 5),
            )
            for each in self._all(self._whole, 25)
        }
        return self._graph(self._last(self._whole, 7)), functions

    def _graph(self, graph: Span) -> Graph:
        inputs = [self._port(value) for value in self._all(graph, 11)]
        return Graph(
            {port.name: element_of(port.type) or "" for port in inputs},
            {self._text(tensor, 8): self._constant(tensor) for tensor in self._all(graph, 5)},
            [self._node(node) for node in self._all(graph, 1)],
            [self._text(value, 1) for value in self._all(graph, 12)],
        )

    def _constant(self, tensor: Span) -> tuple[str, int]:
        return ELEMENT_NAMES.get(self._number(tensor, 2) or 0, ""), self._size(tensor)

    def _node(self, node: Span) -> Node:
        graphs, makes = list[Graph](), ("", 0)
        for attribute in self._all(node, 5):
            graphs += map(self._graph, self._all(attribute, 6))
            name = self._text(attribute, 1)
            if name in ("to", "dtype"):
                makes = ELEMENT_NAMES.get(self._number(attribute, 3) or 0, ""), 0
            elif name == "value":
                makes = self._constant(self._last(attribute, 5))
            elif name.startswith("value_float"):
                makes = "float", attribute[1] - attribute[0]
        names = self._texts(node, 1), self._texts(node, 2)
        return Node(self._text(node, 7), self._text(node, 4), *names, graphs, makes)

    def signature(self) -> Signature:
        graph = self._last(self._whole, 7)
        constants = {self._text(tensor, 8) for tensor in self._all(graph, 5)}
        inputs = [self._port(value) for value in self._all(graph, 11)]
        metadata: dict[str, object] = {
            "producer_name": self._text(self._whole, 2),
            "domain": self._text(self._whole, 4),
            "description": self._text(self._whole, 6),
            "graph_name": self._text(graph, 2),
            "graph_description": self._text(graph, 10),
            "custom_metadata_map": self._pairs(self._whole, 14),
        }
        if (version := self._number(self._whole, 5)) is not None:
            metadata["version"] = version
        return Signature(
            tuple(port for port in inputs if port.name not in constants),
            tuple(self._port(value) for value in self._all(graph, 12)),
            tuple(port for port in inputs if port.name in constants),
            metadata,
        )

    def _port(self, value: Span) -> Port:
        tensor = self._last(self._last(value, 2), 1)
        shape: list[Dimension] = []
        for dimension in self._all(self._last(tensor, 2), 1):
            size = self._number(dimension, 1)
            known = size is not None and size < 2**63  # some exporters write -1 for "any"
            shape.append(size if known else self._text(dimension, 2) or None)
        element = ELEMENT_NAMES.get(self._number(tensor, 1) or 0, "undefined")
        return Port(self._text(value, 1), f"tensor({element})", tuple(shape))

    def _search(self, kind: str, span: Span, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise MalformedError("its graphs are nested too deeply")
        if not self._may_name_a_file(span):
            return  # nearly every node
        if kind == "tensor":
            self._note_tensor(span, top_level=depth == 2)
            return
        if kind == "node":
            self._note_context(span)
        for number, value in self._fields(span):
            if number in _CHILDREN[kind] and isinstance(value, tuple):
                self._search(_CHILDREN[kind][number], value, depth + 1)

    def _may_name_a_file(self, span: Span) -> bool:
        if span[1] - span[0] > _SEARCHABLE:
            return True
        content = self._bytes(span)
        return b"location" in content or b"ep_cache_context" in content

    def _external(self, tensor: Span) -> tuple[str, int, int] | None:
        """The file, offset and length (0 if it isn't given) of a tensor that is kept outside."""
        for number, value in self._fields(tensor):
            if number in _TYPED_DATA:
                break
            if (number, value) == (14, 1):  # data_location is EXTERNAL
                entry = {self._text(pair, 1): self._name(pair, 2) for pair in self._all(tensor, 13)}
                try:
                    offset, length = (int(entry.get(key) or 0) for key in ("offset", "length"))
                except ValueError:
                    raise MalformedError("a tensor's offset or length is not a number") from None
                return entry.get("location", ""), offset, length
        return None

    def _note_tensor(self, tensor: Span, *, top_level: bool) -> None:
        if external := self._external(tensor):
            name, offset, length = external
            end = offset + (length or self._size(tensor))
            self.needs[name] = max(end, self.needs.get(name, 0))
            self.nested |= not top_level

    def _size(self, tensor: Span) -> int:
        """The bytes that a tensor's shape and type call for."""
        count = 1
        for number, value in self._fields(tensor):
            if number == 1 and isinstance(value, int):
                count *= value
            elif number == 1 and isinstance(value, tuple):  # packed
                position, end = value
                while position < end:
                    size, position = self._varint(position, end)
                    count *= size
            count = min(count, 2**63)
        element = ELEMENT_NAMES.get(self._number(tensor, 2) or 0, "")
        width = re.search(r"\d+", element)
        bits = int(width[0]) if width else {"float": 32, "double": 64, "bool": 8}.get(element, 0)
        return (count * bits + 7) // 8

    def _note_context(self, node: Span) -> None:
        """A precompiled model may keep its provider's binary in a file beside it."""
        attributes = {self._text(attribute, 1): attribute for attribute in self._all(node, 5)}
        mode, context = attributes.get("embed_mode"), attributes.get("ep_cache_context")
        if mode and context and not self._number(mode, 3) and (name := self._name(context, 4)):
            # OpenVINO's provider may name an IR, whose weights lie beside that.
            for each in [name, name[:-4] + ".bin"] if name.endswith(".xml") else [name]:
                self.needs.setdefault(each, 0)
                self.contexts.add(each)
            self.nested = True

    def _inline(
        self, kind: str, span: Span, content: Callable[[str], memoryview | None]
    ) -> list[bytes | memoryview]:
        start, end = span
        if not self._may_name_a_file(span):
            return [self._data[start:end]]
        if kind == "tensor":
            external = self._external(span)
            if external is None or (whole := content(external[0])) is None:
                return [self._data[start:end]]
            data = whole[external[1] :][: external[2] or self._size(span)]
            kept = [self._data[a:b] for n, _, a, b in self._records(span) if n not in (13, 14)]
            return [*kept, _header(9, len(data)), data]
        pieces: list[bytes | memoryview] = []
        for number, value, begins, ends in self._records(span):
            if number in _CHILDREN[kind] and isinstance(value, tuple):
                inner = self._inline(_CHILDREN[kind][number], value, content)
                pieces += [_header(number, sum(map(len, inner))), *inner]
            else:
                pieces.append(self._data[begins:ends])
        return pieces

    def _pairs(self, span: Span, number: int) -> dict[str, str]:
        return {self._text(pair, 1): self._text(pair, 2) for pair in self._all(span, number)}

    def _text(self, span: Span, number: int) -> str:
        return self._bytes(self._last(span, number)).decode(errors="replace")

    def _texts(self, span: Span, number: int) -> list[str]:
        return [self._bytes(each).decode(errors="replace") for each in self._all(span, number)]

    def _name(self, span: Span, number: int) -> str:
        """A file's name, which need not be UTF-8."""
        return self._bytes(self._last(span, number)).decode(errors="surrogateescape")

    def _bytes(self, span: Span) -> bytes:
        return bytes(self._data[span[0] : span[1]])

    def _number(self, span: Span, number: int) -> int | None:
        found = [v for n, v in self._fields(span) if n == number and isinstance(v, int)]
        return found[-1] if found else None

    def _last(self, span: Span, number: int) -> Span:
        """An absent field is an empty one."""
        found = self._all(span, number)
        return found[-1] if found else (0, 0)

    def _all(self, span: Span, number: int) -> list[Span]:
        return [v for n, v in self._fields(span) if n == number and isinstance(v, tuple)]

    def _fields(self, span: Span) -> Iterator[tuple[int, int | Span | None]]:
        return (record[:2] for record in self._records(span))

    def _records(self, span: Span) -> Iterator[tuple[int, int | Span | None, int, int]]:
        """Each field's number and value (None for a float), and where it begins and ends."""
        position, end = span
        while position < end:
            begins = position
            key, position = self._varint(position, end)
            number, wire_type = key >> 3, key & 7
            if number == 0 or wire_type not in (0, 1, 2, 5):
                raise MalformedError(f"byte {position - 1} starts no protobuf field")
            if wire_type in (1, 5):
                position += 8 if wire_type == 1 else 4
                yield number, None, begins, position
                continue
            value, position = self._varint(position, end)
            if wire_type == 0:
                yield number, value, begins, position
                continue
            if position + value > end:
                raise self._overrun(end, position + value)
            yield number, (position, position + value), begins, position + value
            position += value

    def _varint(self, position: int, end: int) -> tuple[int, int]:
        value = shift = 0
        for byte in self._data[position : min(end, position + 10)]:
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, position
            shift += 7
        if shift < 70:
            raise self._overrun(end, position + 1)
        raise MalformedError(f"the number before byte {position} never ends")

    def _overrun(self, end: int, wanted: int) -> MalformedError:
        if end == len(self._data):
            return CutOffError(f"it has {end:,} bytes and needs at least {wanted:,}")
        return MalformedError(f"a field runs past byte {end}")


def _header(number: int, size: int) -> bytes:
    """What comes before `size` bytes in the field `number`."""
    return varint(number << 3 | 2) + varint(size)


def varint(number: int) -> bytes:
    """A number as protobuf encodes it."""
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)
