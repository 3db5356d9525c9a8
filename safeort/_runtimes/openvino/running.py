"""A model compiled by OpenVINO."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from safeort._base import vendors
from safeort._base.control import Control
from safeort._base.raw_errors import also, translate
from safeort._model import values
from safeort._model.signature import (
    DTYPES,
    ELEMENT_NUMBERS,
    Placement,
    Port,
    Signature,
    element_of,
)
from safeort._model.values import (
    Array,
    Feed,
    HostTensor,
    Packed,
    Places,
    Pointer,
    Value,
)
from safeort._runtimes import failures, locality
from safeort._runtimes.feeds import Feeds, check_shape
from safeort._runtimes.openvino import methods, tensors
from safeort._runtimes.openvino.core import Threads
from safeort._runtimes.openvino.native_types import (
    Request,
    Tensor,
)
from safeort._runtimes.openvino.requests import Requests
from safeort._runtimes.protocol import Backend
from safeort._system import native
from safeort.errors import InvalidInputError, SafeOrtError, UnsupportedError

_HOST = locality.Reach()
_WIDE = ("tensor(int64)", "tensor(uint64)", "tensor(uint32)")


class OpenVinoBackend(Backend):
    def __init__(
        self,
        requests: Requests,
        signature: Signature,
        placement: Placement,
        keep: object,
        *,
        for_session: bool,
    ) -> None:
        self.signature = signature
        self.placement = placement
        self._requests = requests
        self._keep = keep  # the weights that it points into, and the Core
        self._for_session = for_session  # or else for a Core, which has no other runtime to offer
        self._tensor: Callable[[Array, bool], Tensor] = vendors.openvino().Tensor
        self._feeds = Feeds(signature)
        self._inputs = {port.name: index for index, port in enumerate(signature.inputs)}
        self._outputs = {
            port.name: (index, element_of(port.type) or "")
            for index, port in enumerate(signature.outputs)
        }
        self._scalars = [signature.inputs[index].name for index in requests.scalar_inputs]
        self._wide = [port.name for port in signature.inputs if port.type in _WIDE]

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> list[Any]:
        names = self._feeds.check_output_names(names)
        results = self._run(names, None, feed, control)
        for index, result in enumerate(results):
            if type(result) is Packed:
                results[index] = _as_onnxruntime_would(names[index], result)
            elif result.dtype.hasobject:
                results[index] = tensors.decoded(result)
        return results

    def run_into(self, outputs: Places, feed: Feed, control: Control | None) -> Sequence[Value]:
        return self._run(self._feeds.check_output_names(list(outputs)), outputs, feed, control)

    def _run(
        self, names: list[str], places: Places | None, feed: Feed, control: Control | None
    ) -> list[HostTensor]:
        if Threads.lost_at_work:
            raise UnsupportedError(
                "This process was forked while OpenVINO was at work, so a run here could hang. "
                "Make the session with isolated=True, which survives any fork."
            )
        checked = self._feeds.check(feed)
        if checked is not feed:
            # A value from a device has not had its type checked.
            checked = self._feeds.check({n: _in_host_memory(n, v) for n, v in checked.items()})
        for name in self._scalars:
            checked = checked | {name: _as_scalar(name, checked[name])}
        for name in self._wide:
            self._refuse_wide_values(name, checked[name])

        def read(request: Request) -> list[HostTensor]:
            found = [self._read(request, name) for name in names]
            return _deliver(places, found) if places else list(map(_own, found))

        try:
            # The request only points into these, so they must outlive the run.
            inputs = {self._inputs[n]: self._wrap(value) for n, value in checked.items()}
            return self._requests.infer(
                inputs, read, control, lambda: self._feeds.check_shapes(checked)
            )
        except Exception as error:
            raise self._failure(error, control)  # noqa: B904 - it has its cause

    def _wrap(self, value: HostTensor) -> Tensor:
        if type(value) is Packed or value.dtype.kind in tensors.STRINGS:
            return tensors.copy_of(value)
        if not value.flags.carray:
            value = np.array(value, order="C")
        return self._tensor(value, True)

    def _read(self, request: Request, name: str) -> HostTensor:
        """An array may be the request's own memory, which its next run overwrites."""
        index, element = self._outputs[name]
        tensor = request.get_output_tensor(index)
        if element == "string" or element not in DTYPES:
            return tensors.read(tensor, element)
        return tensor.data

    def _refuse_wide_values(self, name: str, array: Array) -> None:
        if array.size and not (array.min() >= -(2**31) and array.max() < 2**31):
            other = ', or use device="cpu"' if self._for_session else ""
            raise also(
                InvalidInputError,
                f"Input {name!r} holds {array.dtype} values from {array.min()} to {array.max()}, "
                "but OpenVINO computes integers in 32 bits (int32), and would silently overflow. "
                f"Scale or clip the values into that range{other}.",
                "InvalidArgument",
            )

    def _failure(self, error: Exception, control: Control | None) -> SafeOrtError:
        failure = failures.already_explained(error, self._requests.closing, control)
        return failure or failures.run_failure(error, self.placement.device, "Fail")

    def call(self, method: str, arguments: tuple[object, ...], control: Control | None) -> object:
        if method in ("end_profiling", "get_profiling_start_time_ns"):
            return "" if method == "end_profiling" else 0  # as onnxruntime does with profiling off
        if method not in methods.OF_MODEL and method not in methods.OF_REQUEST:
            raise UnsupportedError(f'OpenVINO has no {method}(). It needs a device such as "cpu".')
        try:
            if method in methods.OF_MODEL:
                return methods.OF_MODEL[method](self._requests.compiled, *arguments)
            return methods.OF_REQUEST[method](self._requests.keeper_of_state(control), *arguments)
        except (RuntimeError, TypeError) as error:
            failures.take(error)
            message = f"{method}() failed on {self.placement.device}: {failures.describe(error)}"
            raise translate(InvalidInputError, message, error)  # noqa: B904 - it has its cause

    def cancel(self) -> None:
        self._requests.cancel()

    def close(self, wait: bool) -> None:
        self._requests.close()
        self._keep = None
        native.trim_heap()

    def after_fork(self, busy: bool) -> bool:
        native.leak(self._keep)
        self._requests.after_fork()
        Threads.lost_at_work |= busy
        return not self._requests.threaded  # a run on the caller's thread needs no other


def _as_scalar(name: str, value: Value) -> Value:
    """onnxruntime takes a scalar in any shape that holds one element."""
    if type(value) is not ndarray or not value.ndim:
        return value
    if value.size != 1:
        check_shape(Port(name, "", ()), value.shape)
    return value.reshape(())


def _in_host_memory(name: str, value: object) -> HostTensor:
    value = locality.localize(name, value, _HOST)
    if isinstance(value, Pointer):
        return values.at_address(value.address, value.element_type, value.shape)
    if not isinstance(value, ndarray | Packed):
        raise UnsupportedError(f"{name!r} is not a dense tensor, and OpenVINO takes no other.")
    return value


def _own(result: HostTensor) -> HostTensor:
    return result.copy() if type(result) is ndarray else result


def _deliver(places: Places, results: list[HostTensor]) -> list[HostTensor]:
    targets: list[Any] = [
        place
        if place is None or locality.destination(name, place, _HOST) is None
        else _in_host_memory(name, place)
        for name, place in places.items()
    ]
    filled = values.fill(targets, results)
    pairs = zip(targets, results, strict=True)
    return [target if filled and target is not None else _own(result) for target, result in pairs]


def _as_onnxruntime_would(name: str, result: Packed) -> Array:
    if result.element_type == ELEMENT_NUMBERS["float8e4m3fn"]:
        return values.bytes_of(result).reshape(result.shape)
    message = f"numpy has no type for the output {name!r}: read it with run_with_ort_values."
    raise also(UnsupportedError, message, "RuntimeError")
