"""The many forms in which OpenVINO takes inputs and gives outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy import ndarray

from safeort._api.openvino.base import invalid
from safeort._api.openvino.native import OVDict, Tensor
from safeort._api.openvino.ports import Ports, Results
from safeort._base import arguments
from safeort._engine.calls import Run
from safeort._model.signature import DTYPES, ELEMENT_NUMBERS
from safeort._model.values import Array, Feed, Packed
from safeort._runtimes.feeds import shape_problem
from safeort._runtimes.openvino import tensors


class Batch(tuple[Tensor, ...]):
    """The tensors that make up one input. Each run reads what they then hold."""

    def joined(self) -> Tensor:
        """One tensor, with the batch as its first dimension."""
        if not all(isinstance(each, Tensor) for each in self):
            raise invalid("A batch is a list of openvino.Tensor objects.", "TypeError")
        kinds = {(each.element_type.get_type_name(), *list(each.shape)[1:]) for each in self}
        if len(kinds) != 1 or not len(self[0].shape):
            raise invalid("A batch needs one or more tensors, all of the same type and shape.")
        rows = sum(each.shape[0] for each in self)
        whole = Tensor(self[0].element_type, [rows, *list(self[0].shape)[1:]])
        np.concatenate([each.data for each in self], out=whole.data)
        return whole


Input = Tensor | Batch | Array | Packed

# The element types for which numpy can view a tensor's own memory.
VIEWABLE = DTYPES.keys() - {"string"}


class ModelPorts:
    """A compiled model's inputs and outputs.

    With `per_request`, a run leaves a state or a profile behind in the native request, so each
    InferRequest needs a native one of its own.
    """

    def __init__(self, inputs: Ports, outputs: Ports, *, per_request: bool) -> None:
        self.inputs, self.outputs, self.per_request = inputs, outputs, per_request
        # Without places, a run converts strings and bfloat16 as onnxruntime does, not as OpenVINO.
        self._needs_places = not VIEWABLE.issuperset(outputs.elements)

    def call(self, given: Mapping[int, Input], offers: Mapping[int, Array]) -> Run:
        """`offers` are the arrays that outputs may be written to, by index."""
        feed = _feed_of(self.inputs, given)
        if not (offers or self._needs_places):
            return Run(None, feed)
        return Run.into({p.name: offers.get(i) for i, p in enumerate(self.outputs.declared)}, feed)

    def warm_up(self) -> dict[int, Input]:
        """The inputs of a run that is made before any have been given."""
        return {index: blank(self.inputs, index) for index in range(len(self.inputs.natives))}


def gather(ports: Ports, inputs: object) -> dict[int, Tensor | Array | Packed]:
    """By index, each input as the Tensor that was given, or as a value of the port's type."""
    pairs: Iterable[tuple[object, object]]
    if type(inputs) is dict:
        pairs = inputs.items()
    elif inputs is None:
        pairs = ()
    elif isinstance(inputs, OVDict):  # one model's results, as the next one's inputs
        pairs = enumerate(inputs.values())
    elif isinstance(inputs, Mapping):
        pairs = inputs.items()
    elif isinstance(inputs, list | tuple) and not (len(ports.natives) == 1 and _is_data(inputs)):
        pairs = enumerate(inputs)
    elif isinstance(inputs, Tensor | str | bytes | int | float) or hasattr(inputs, "__array__"):
        pairs = [(ports.index(), inputs)]
    elif len(ports.natives) == 1:  # numpy may yet make an array of it
        pairs = [(0, inputs)]
    else:
        message = f"Pass a dict or a list of inputs, not {type(inputs).__name__}. {ports.hint()}"
        raise invalid(message, "TypeError", theirs=_incompatible(inputs))
    gathered: dict[int, Tensor | Array | Packed] = {}
    for key, value in pairs:
        index = ports.index(key)
        if isinstance(value, Tensor):
            gathered[index] = check_tensor(ports, index, value)
        else:
            gathered[index] = converted = _convert(ports, index, value)
            _check_shape(ports, index, converted.shape)
    return gathered


def check_tensor(ports: Ports, index: int, tensor: object) -> Tensor:
    name = ports.declared[index].name
    if not isinstance(tensor, Tensor):
        kind = type(tensor).__name__
        raise invalid(f"{name!r} takes an openvino.Tensor here, not {kind}.", "TypeError")
    if tensor.element_type != ports.types[index]:
        expected, got = ports.types[index].get_type_name(), tensor.element_type.get_type_name()
        raise invalid(
            f"The {ports.kind} {name!r} is of type {expected}, but the tensor is {got}.",
            theirs=f"ParameterMismatch: Failed to set tensor for {ports.kind} with precision: "
            f"{got}, since the model {ports.kind} tensor precision is: {expected}",
        )
    if ports.kind == "input" or ports.shapes[index].is_static:
        _check_shape(ports, index, tuple(tensor.shape))
    return tensor


def require(ports: Ports, present: Iterable[int]) -> None:
    """Refuse a missing input, for which OpenVINO would use what an earlier call left."""
    missing = sorted(set(range(len(ports.natives))).difference(present))
    if missing:
        names = arguments.listing([ports.declared[index].name for index in missing])
        raise invalid(
            f"Required inputs ({names}) are missing. Pass every input. For one that stays the same "
            "from call to call, use an InferRequest and its set_tensor()."
        )


def blank(ports: Ports, index: int) -> Tensor:
    """A tensor of zeros. As in OpenVINO, a free dimension is 0."""
    shape = ports.shapes[index]
    sizes = [d.get_length() if d.is_static else 0 for d in shape] if shape.rank.is_static else [0]
    tensor = Tensor(ports.types[index], sizes)
    if ports.elements[index] != "string":
        np.copyto(tensor.data, np.zeros((), tensor.data.dtype))
    return tensor


def _feed_of(ports: Ports, given: Mapping[int, Input]) -> Feed:
    feed = {}
    for index, value in given.items():
        element = ports.elements[index]
        if type(value) is Batch:
            value = value.joined()
        data = tensors.view(value, element) if isinstance(value, Tensor) else value
        if element == "string" and isinstance(data, ndarray):
            data = _for_a_feed(data)
        feed[ports.declared[index].name] = data
    return feed


def _for_a_feed(strings: Array) -> Array:
    """A feed takes what is not UTF-8, NULs and all, only as an array of raw bytes."""
    try:
        "".join(strings.flat).encode()
    except UnicodeEncodeError:
        try:
            encoded: Array = tensors.as_bytes(strings)
        except UnicodeEncodeError as error:
            raise invalid(f"A string input is not valid text: {error}") from None
        return encoded.view(f"V{encoded.itemsize}")
    return strings


def results_of(ports: Ports, outputs: Iterable[Array | Packed], decode_strings: bool) -> Results:
    """`outputs` become the caller's."""
    arrays: list[Array] = []
    for value in outputs:
        if isinstance(value, Packed):
            arrays.append(tensors.copy_of(value).data)
        elif not value.dtype.hasobject:
            arrays.append(value)
        elif decode_strings:
            arrays.append(tensors.decoded(value).astype(str))
        else:
            arrays.append(tensors.as_bytes(value))
    return Results(ports, arrays)


def _is_data(items: Sequence[object]) -> bool:
    """Whether `items` is itself the content of a tensor, and not a list of tensors."""
    return isinstance(items, list) and all(
        isinstance(item, str | bytes | int | float) or (isinstance(item, list) and _is_data(item))
        for item in items
    )


def _check_shape(ports: Ports, index: int, shape: tuple[int, ...]) -> None:
    if shape == ports.last_good_shapes[index]:
        return
    port = ports.declared[index]
    if not port.shape and (not ports.shapes[index].rank.is_static or math.prod(shape) == 1):
        return
    if problem := shape_problem(port, shape):
        theirs = f"Can't set the {ports.kind} tensor with index: {index}, because the shapes are "
        theirs += f"incompatible. The {ports.kind} tensor size is not equal to the model "
        raise invalid(problem[0], theirs=f"{theirs}{ports.kind} type.")
    ports.last_good_shapes[index] = shape


def _incompatible(value: object) -> str:
    return f"Incompatible inputs of type: {type(value)}"


def _convert(ports: Ports, index: int, value: object) -> Array | Packed:
    element, port = ports.elements[index], ports.declared[index]
    dtype = DTYPES.get(element)
    if type(value) is ndarray and value.dtype is dtype and value.ndim and element != "string":
        return value
    try:
        array = np.asarray(value)
        if array.dtype.hasobject and element != "string":  # it may hold numbers
            array = np.array(array.tolist())
    except ValueError as error:
        raise invalid(f"The input {port.name!r} makes no array: {error}", "ValueError") from None
    if array.dtype.kind not in ("OSUT" if element == "string" else "biuf"):
        got = array.dtype if isinstance(value, ndarray) else type(value).__name__
        raw = ["TypeError", "ValueError"] if array.dtype.kind in "SU" else ["TypeError"]
        message = f"The input {port.name!r} is a {port.type}; got {got}."
        raise invalid(message, *raw, theirs=_incompatible(value))
    if not array.ndim:  # a number will do for any shape that holds one
        array = array.reshape((1,) * len(port.shape))
    if element == "string":
        text: Array = tensors.as_text(array)
        return text
    if element == "bfloat16":
        return Packed(_as_bfloat16(array), ELEMENT_NUMBERS[element], array.shape)
    if dtype is None:
        raise invalid(f"numpy has no type for the input {port.name!r}. Pass an openvino.Tensor.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False).view(dtype)
    if dtype.kind in "iu" and (changed := array[cast != array]).size:
        raise invalid(
            f"The input {port.name!r} is a {port.type}, which can't hold the value "
            f"{changed.flat[0]}. Round or convert the values yourself."
        )
    return cast


def _as_bfloat16(array: Array) -> Array:
    """OpenVINO shows bfloat16 as float16, so an array of that type is taken bit for bit."""
    if array.dtype == np.float16:
        return np.ascontiguousarray(array)
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    odd = bits >> 16 & 1  # OpenVINO rounds these to the nearest value, and truncates the others
    return ((bits + odd * 0x8000) >> 16).astype(np.uint16)
