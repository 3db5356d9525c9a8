"""InferRequest."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from safeort._api.openvino.checked import Checked, invalid
from safeort._api.openvino.feeding import Batch
from safeort._api.openvino.ports import Ports
from safeort._api.openvino.running import FOREVER, Request, Shape
from safeort._api.openvino.states import VariableState
from safeort._base import arguments, vendors
from safeort._engine.slot import Slot

if TYPE_CHECKING:
    from safeort._api.openvino.compiled import CompiledModel


class InferRequest(Checked[Request]):
    """OpenVINO's `InferRequest`: tensors that are written in place, and a state of its own.

    It serves one run at a time, and raises if it is used during one.
    """

    _safeort_noun = "InferRequest"

    def __init__(self, other: InferRequest) -> None:
        if not isinstance(other, InferRequest):
            raise TypeError("An InferRequest comes from CompiledModel.create_infer_request().")
        self._safeort_alias(other)

    # Running.

    def infer(
        self,
        inputs: Any = None,
        share_inputs: bool = False,
        share_outputs: bool = False,
        *,
        decode_strings: bool = True,
    ) -> Any:
        """Run the model, and return an `OVDict` of arrays that are yours to keep."""
        return self._safeort_live().infer(inputs, share_inputs, decode_strings)

    def start_async(
        self, inputs: Any = None, userdata: Any = None, share_inputs: bool = False
    ) -> None:
        """Start a run. `wait` raises its error, if it has one."""
        self._safeort_live().start(self, inputs, share_inputs, userdata)

    def wait(self) -> None:
        """Wait for the run and its callback."""
        self._safeort_live().wait(FOREVER)

    def wait_for(self, timeout: int) -> bool:
        """Wait for at most `timeout` milliseconds, and say whether the run has finished."""
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of milliseconds, not {timeout!r:.100}")
        if not timeout >= 0:
            raise invalid(f"timeout must be 0 or more milliseconds, not {timeout}. Or call wait().")
        return self._safeort_live().wait(min(timeout / 1000, FOREVER))

    def cancel(self) -> None:
        """Stop the run, which then raises InferenceError."""
        self._safeort_live().cancel()

    def set_callback(self, callback: Callable[[Any], object], userdata: Any) -> None:
        """Have `callback(userdata)` called, on another thread, after each successful async run."""
        arguments.callback("callback", callback)
        request = self._safeort_live()
        request.check_idle()
        request.callback, request.userdata = lambda _, ran: callback(ran.userdata), userdata

    @property
    def userdata(self) -> Any:
        """What the callback is given."""
        return self._safeort_live().userdata

    @property
    def results(self) -> Any:
        """Copies of the outputs, as an `OVDict`."""
        return self._safeort_live().results()

    @property
    def latency(self) -> float:
        """How long the last run took, in milliseconds."""
        return self._safeort_live().latency

    # Tensors.

    def get_tensor(self, name: Any = None, *, port: Any = None) -> Any:
        """The tensor of an input or output, by name or port. Each run uses it in place."""
        return self._safeort_live().tensor(*self._safeort_locate(port or name))

    def get_input_tensor(self, index: int | None = None) -> Any:
        """The tensor of an input by its index, or of the only one."""
        request = self._safeort_live()
        return request.tensor(request.shape.inputs, request.shape.inputs.index(index))

    def get_output_tensor(self, index: int | None = None) -> Any:
        """The tensor of an output by its index, or of the only one."""
        request = self._safeort_live()
        return request.tensor(request.shape.outputs, request.shape.outputs.index(index))

    def set_tensor(self, name: Any = None, tensor: Any = None, *, port: Any = None) -> None:
        """Use `tensor` for an input or output, by name or port."""
        self._safeort_live().bind(*self._safeort_locate(port or name), tensor)

    def set_input_tensor(self, index: Any = None, tensor: Any = None) -> None:
        """`set_input_tensor(index, tensor)`, or `set_input_tensor(tensor)` for the only input."""
        self._safeort_bind(self._safeort_live().shape.inputs, index, tensor)

    def set_output_tensor(self, index: Any = None, tensor: Any = None) -> None:
        """`set_output_tensor(index, tensor)`, or `set_output_tensor(tensor)` for the only one."""
        self._safeort_bind(self._safeort_live().shape.outputs, index, tensor)

    def set_tensors(self, inputs: Any, tensors: Sequence[Any] | None = None) -> None:
        """Tensors by name or port, or one input's name or port and the tensors of its batch."""
        for key, tensor in (inputs if tensors is None else {inputs: _batch(tensors)}).items():
            self.set_tensor(key, tensor)

    def set_input_tensors(self, inputs: Any, tensors: Sequence[Any] | None = None) -> None:
        """Tensors by index, or the tensors of a batch, after an index if there are several."""
        if tensors is not None:
            inputs = {inputs: _batch(tensors)}
        elif not isinstance(inputs, Mapping):
            inputs = {None: _batch(inputs)}
        for index, tensor in inputs.items():
            self.set_input_tensor(index, tensor)

    def set_output_tensors(self, outputs: Mapping[int, Any]) -> None:
        """Tensors by index."""
        for index, tensor in outputs.items():
            self.set_output_tensor(index, tensor)

    @property
    def input_tensors(self) -> list[Any]:
        """The tensor of each input."""
        return list(map(self.get_input_tensor, range(len(self.model_inputs))))

    @property
    def output_tensors(self) -> list[Any]:
        """The tensor of each output."""
        return list(map(self.get_output_tensor, range(len(self.model_outputs))))

    def _safeort_bind(self, ports: Ports, index: Any, tensor: Any) -> None:
        index, tensor = (None, index) if tensor is None else (index, tensor)
        self._safeort_live().bind(ports, ports.index(index), tensor)

    def _safeort_locate(self, key: Any) -> tuple[Ports, int]:
        shape = self._safeort_live().shape
        is_result = hasattr(key, "get_node") and key.get_node().get_type_name() == "Result"
        for ports in (shape.inputs, shape.outputs)[is_result:]:
            if (index := ports.find(key)) is not None:
                return ports, index
        hints = f"{shape.inputs.hint(key)} {shape.outputs.hint(key)}"
        raise invalid(f"The model has no input or output {key!r:.100}. {hints}")

    # The model, and the state.

    @property
    def model_inputs(self) -> list[Any]:
        """The compiled model's input ports."""
        return list(self._safeort_live().shape.inputs.natives)

    @property
    def model_outputs(self) -> list[Any]:
        """The compiled model's output ports."""
        return list(self._safeort_live().shape.outputs.natives)

    def get_compiled_model(self) -> CompiledModel:
        """The model that made this request."""
        request = self._safeort_live()
        compiled: CompiledModel = request.slot.handle() or request.owner
        return compiled

    def query_state(self) -> list[VariableState]:
        """The variables of this request's state."""
        return self._safeort_live().states.query(self)

    def reset_state(self) -> None:
        """Clear this request's state."""
        self._safeort_live().states.reset()

    def get_profiling_info(self) -> list[Any]:
        """An `openvino.ProfilingInfo` for each operation of the last run."""
        return [_profile(*row) for row in self._safeort_live().invoke("get_profiling_info")]

    @property
    def profiling_info(self) -> list[Any]:
        """The same as `get_profiling_info()`."""
        return self.get_profiling_info()


def open_request(slot: Slot, shape: Shape, owner: object) -> InferRequest:
    return InferRequest.__new__(InferRequest)._safeort_own(Request(slot, shape, owner))


def _batch(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else Batch(tensors)


def _profile(status: str, real: int, cpu: int, *names: str) -> Any:
    info = vendors.openvino().ProfilingInfo()
    ticks = functools.partial(timedelta, 0, 0)
    info.status, info.real_time, info.cpu_time = (
        info.Status.__members__[status],
        ticks(real),
        ticks(cpu),
    )
    info.node_name, info.exec_type, info.node_type = names
    return info
