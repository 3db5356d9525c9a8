"""InferRequest."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from safeort._api.openvino.base import OpenVinoHandle, invalid
from safeort._api.openvino.conversion import Batch, ModelPorts
from safeort._api.openvino.native import Tensor
from safeort._api.openvino.ports import Ports, not_found
from safeort._api.openvino.runner import FOREVER, Runner
from safeort._api.openvino.states import VariableState
from safeort._base import arguments, vendors
from safeort._engine.slot import Slot


class InferRequest(OpenVinoHandle[Runner]):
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
        inputs: object = None,
        share_inputs: bool = False,
        share_outputs: bool = False,
        *,
        decode_strings: bool = True,
    ) -> Any:
        """Run the model, and return an `OVDict` of arrays that are yours to keep."""
        return self._safeort_live().infer(inputs, share_inputs, decode_strings)

    def start_async(
        self, inputs: object = None, userdata: object = None, share_inputs: bool = False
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

    def set_callback(self, callback: Callable[[Any], object], userdata: object) -> None:
        """Have `callback(userdata)` called, on another thread, after each successful async run."""
        arguments.callback("callback", callback)
        runner = self._safeort_live()
        runner.check_idle()
        runner.callback, runner.userdata = lambda _, ran: callback(ran.userdata), userdata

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

    def get_tensor(self, name: object = None, *, port: object = None) -> Any:
        """The tensor of an input or output, by name or port. Each run uses it in place."""
        return self._safeort_live().tensor(*self._safeort_locate(port or name))

    def get_input_tensor(self, index: int | None = None) -> Any:
        """The tensor of an input by its index, or of the only one."""
        runner = self._safeort_live()
        return runner.tensor(runner.ports.inputs, runner.ports.inputs.index(index))

    def get_output_tensor(self, index: int | None = None) -> Any:
        """The tensor of an output by its index, or of the only one."""
        runner = self._safeort_live()
        return runner.tensor(runner.ports.outputs, runner.ports.outputs.index(index))

    def set_tensor(
        self, name: object = None, tensor: object = None, *, port: object = None
    ) -> None:
        """Use `tensor` for an input or output, by name or port."""
        self._safeort_live().bind(*self._safeort_locate(port or name), tensor)

    def set_input_tensor(self, index: object = None, tensor: object = None) -> None:
        """`set_input_tensor(index, tensor)`, or `set_input_tensor(tensor)` for the only input."""
        self._safeort_bind(self._safeort_live().ports.inputs, index, tensor)

    def set_output_tensor(self, index: object = None, tensor: object = None) -> None:
        """`set_output_tensor(index, tensor)`, or `set_output_tensor(tensor)` for the only one."""
        self._safeort_bind(self._safeort_live().ports.outputs, index, tensor)

    def set_tensors(self, inputs: Any, tensors: Sequence[Any] | None = None) -> None:
        """Tensors by name or port, or one input's name or port and the tensors of its batch."""
        for key, tensor in dict(inputs if tensors is None else {inputs: _batch(tensors)}).items():
            self.set_tensor(key, tensor)

    def set_input_tensors(self, inputs: Any, tensors: Sequence[Any] | None = None) -> None:
        """Tensors by index, or the tensors of a batch, after an index if there are several."""
        if tensors is not None:
            inputs = {inputs: _batch(tensors)}
        elif not isinstance(inputs, Mapping):
            inputs = {None: _batch(inputs)}
        for index, tensor in inputs.items():
            self.set_input_tensor(index, tensor)

    def set_output_tensors(self, outputs: Mapping[int, object]) -> None:
        """Tensors by index."""
        for index, tensor in dict(outputs).items():
            self.set_output_tensor(index, tensor)

    @property
    def input_tensors(self) -> list[Any]:
        """The tensor of each input."""
        return list(map(self.get_input_tensor, range(len(self.model_inputs))))

    @property
    def output_tensors(self) -> list[Any]:
        """The tensor of each output."""
        return list(map(self.get_output_tensor, range(len(self.model_outputs))))

    def _safeort_bind(self, ports: Ports, index: object, tensor: object) -> None:
        index, tensor = (None, index) if tensor is None else (index, tensor)
        if not isinstance(tensor, Tensor | Batch):
            raise invalid(f"Pass an openvino.Tensor, not {type(tensor).__name__}.", "TypeError")
        self._safeort_live().bind(ports, ports.index(index), tensor)

    def _safeort_locate(self, key: object) -> tuple[Ports, int]:
        model = self._safeort_live().ports
        is_result = hasattr(key, "get_node") and key.get_node().get_type_name() == "Result"
        for ports in (model.outputs,) if is_result else (model.inputs, model.outputs):
            if (index := ports.find(key)) is not None:
                return ports, index
        hints = f"{model.inputs.hint(key)} {model.outputs.hint(key)}"
        message = f"The model has no input or output {key!r:.100}. {hints}"
        raise invalid(message, theirs=not_found("input", key))

    # The model, and the state.

    @property
    def model_inputs(self) -> list[Any]:
        """The compiled model's input ports."""
        return list(self._safeort_live().ports.inputs.natives)

    @property
    def model_outputs(self) -> list[Any]:
        """The compiled model's output ports."""
        return list(self._safeort_live().ports.outputs.natives)

    def get_compiled_model(self) -> Any:
        """The `CompiledModel` that made this request."""
        runner = self._safeort_live()
        return runner.slot.handle() or runner.owner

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


def open_request(slot: Slot, ports: ModelPorts, owner: object) -> InferRequest:
    return InferRequest.__new__(InferRequest)._safeort_own(Runner(slot, ports, owner))


def _batch(tensors: Sequence[Any]) -> object:
    return tensors[0] if len(tensors) == 1 else Batch(tensors)


def _profile(status: str, real: int, cpu: int, *names: str) -> object:
    info = vendors.openvino().ProfilingInfo()
    info.status = info.Status.__members__[status]
    info.real_time, info.cpu_time = timedelta(microseconds=real), timedelta(microseconds=cpu)
    info.node_name, info.exec_type, info.node_type = names
    return info
