"""CompiledModel."""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any

from numpy import ndarray

from safeort._api.openvino import conversion
from safeort._api.openvino.base import (
    OpenVinoHandle,
    control_for,
    invoke,
    perform,
)
from safeort._api.openvino.conversion import ModelPorts
from safeort._api.openvino.ports import Ports
from safeort._api.openvino.request import InferRequest, open_request
from safeort._api.openvino.runner import LastRun
from safeort._api.openvino.states import States, VariableState
from safeort._base import sync, vendors
from safeort._base.control import Companion, locked
from safeort._base.raw_errors import as_runtime_error
from safeort._engine.lease import Lease
from safeort._engine.slot import Slot
from safeort._runtimes.openvino import properties
from safeort._runtimes.openvino.properties import plain
from safeort.errors import SafeOrtError


class CompiledModel(OpenVinoHandle[Slot]):
    """OpenVINO's `CompiledModel`. Any number of threads can call it at once.

    It is also a handle, with `with`, `close`, `closed` and `move`.
    """

    _safeort_noun = "CompiledModel"
    _safeort_ports: ModelPorts
    _safeort_state: Companion | None = None  # for calls on a stateful model itself
    _safeort_states: States
    _safeort_last: LastRun | None = None  # the inputs and outputs of the last such call
    _safeort_request: InferRequest | None = None  # behind `_infer_request`

    def __init__(self, other: CompiledModel, weights: bytes | None = None) -> None:
        if not isinstance(other, CompiledModel):
            raise TypeError(
                "A CompiledModel comes from Core.compile_model() or Core.import_model()."
            )
        self._safeort_alias(other)
        self._safeort_ports = other._safeort_ports
        self._safeort_begin_state(other._safeort_state is not None)

    def _safeort_begin_state(self, stateful: bool) -> None:
        state = self._safeort_state = Companion(own_state=True) if stateful else None
        self._safeort_states = States(functools.partial(invoke, self._safeort_resource, state))
        self._safeort_turn = sync.Lock()

    @property
    def _infer_request(self) -> InferRequest | None:
        """The request that OpenVINO's own class makes for its calls, which NNCF reads and sets.

        Calls use none until somebody has done that, so that they can run at the same time.
        """
        if self._safeort_request is None and self._safeort_last is not None and not self.closed:
            request = self.create_infer_request()
            runner = request._safeort_live()
            runner.take_over(self._safeort_state, self._safeort_states, self._safeort_last)
            self._infer_request = request
        return self._safeort_request

    @_infer_request.setter
    def _infer_request(self, request: InferRequest | None) -> None:
        if request is None:
            self._safeort_begin_state(self._safeort_state is not None)
        self._safeort_request, self._safeort_last = request, None

    def close(self, timeout: float | None = None) -> None:
        """Free the model, after waiting for its runs. They are cancelled at `timeout`."""
        super().close(timeout)
        self._safeort_last = self._safeort_request = None

    def _safeort_describe(self, resource: Slot) -> str:
        model = resource.current.model
        return f"on {model.device}, {'isolated' if model.plan.isolated else 'in-process'}"

    def __call__(
        self,
        inputs: object = None,
        share_inputs: bool = True,
        share_outputs: bool = False,
        *,
        decode_strings: bool = True,
    ) -> Any:
        """Run the model, and return an `OVDict` of arrays that are yours to keep."""
        slot, ports = self._safeort_live(), self._safeort_ports
        if (request := self._safeort_request) is not None:
            infer = functools.partial(request.infer, decode_strings=decode_strings)
            return locked(self._safeort_turn, self._safeort_live, infer, inputs, share_inputs)
        given, last = conversion.gather(ports.inputs, inputs), self._safeort_last
        if len(given) < len(ports.inputs.natives) and (given or (last and last[0])):
            conversion.require(ports.inputs, given)
        state = self._safeort_state
        if state is not None:
            self._safeort_states.before_run()
        control = None if state is None else control_for(slot.current.model.timeout, state)
        outputs = perform(slot, ports.call(given or ports.warm_up(), {}), control)
        if not share_inputs:  # the caller may now change its arrays, or unmap their memory
            given = {i: each.copy() if type(each) is ndarray else each for i, each in given.items()}
        self._safeort_last = given, outputs
        return conversion.results_of(ports.outputs, outputs, decode_strings)

    def infer_new_request(self, inputs: object = None) -> Any:
        """Run the model on a new request, and so from a fresh state."""
        with self.create_infer_request() as request:
            return request.infer(inputs, share_inputs=True)

    def create_infer_request(self) -> InferRequest:
        """A request with tensors and a state of its own."""
        return open_request(self._safeort_live(), self._safeort_ports, self)

    @property
    def inputs(self) -> list[Any]:
        """The input ports."""
        self._safeort_live()
        return list(self._safeort_ports.inputs.natives)

    @property
    def outputs(self) -> list[Any]:
        """The output ports."""
        self._safeort_live()
        return list(self._safeort_ports.outputs.natives)

    def input(self, index: int | str | None = None, *, tensor_name: str | None = None) -> Any:
        """An input port by its index or name, or the only one."""
        return self.inputs[self._safeort_ports.inputs.index(tensor_name or index)]

    def output(self, index: int | str | None = None, *, tensor_name: str | None = None) -> Any:
        """An output port by its index or name, or the only one."""
        return self.outputs[self._safeort_ports.outputs.index(tensor_name or index)]

    def query_state(self) -> list[VariableState]:
        """The variables of the state that calling the model itself uses."""
        return self._safeort_current_states().query(self)

    def reset_state(self) -> None:
        """Clear the state that calling the model itself uses."""
        self._safeort_current_states().reset()

    def _safeort_current_states(self) -> States:
        self._safeort_live()
        if self._safeort_request is not None:
            return self._safeort_request._safeort_live().states
        self._safeort_last = self._safeort_last or ({}, [])  # which counts as a first use
        return self._safeort_states

    def get_property(self, property: str) -> Any:
        """One of the compiled model's properties."""
        return properties.native(self._safeort_invoke("get_property", str(property)))

    def set_property(self, properties: Mapping[str, object] | tuple[str, object]) -> None:
        """Change properties, where the device allows that."""
        given = dict([properties] if isinstance(properties, tuple) else properties)
        settings = {str(name): plain(value) for name, value in given.items()}
        self._safeort_invoke("set_property", settings)
        model = self._safeort_live().current.model
        model.replan(model.plan.after_call("set_property", (settings,)))  # for any later load

    def export_model(self, model_stream: io.BytesIO | None = None) -> io.BytesIO | None:
        """The model in the form that `Core.import_model` takes, or else write that to a stream."""
        if not (model_stream is None or hasattr(model_stream, "write")):
            raise TypeError(
                f"`model_stream` must be an io.BytesIO object, not {model_stream!r:.100}"
            )
        exported = self._safeort_invoke("export_model")
        if model_stream is None:
            return io.BytesIO(exported)
        model_stream.write(exported)
        model_stream.seek(0)
        return None

    def get_runtime_model(self) -> Any:
        """An `openvino.Model` that shows the graph as the device runs it. It can't be compiled."""
        return _runtime_model(self._safeort_invoke("get_runtime_model"))

    def release_memory(self) -> None:
        """Free the buffers for intermediate results, until the next run."""
        self._safeort_invoke("release_memory")

    def _safeort_invoke(self, method: str, *arguments: object) -> Any:
        return invoke(self._safeort_live(), None, method, *arguments)


def open_compiled(slot: Slot) -> CompiledModel:
    compiled = CompiledModel.__new__(CompiledModel)._safeort_own(slot)
    try:
        described, signature = invoke(slot, None, "ports"), slot.read(Lease.signature)
        stateful = slot.read(Lease.placement).stateful
        compiled._safeort_ports = ModelPorts(
            Ports("input", described["inputs"], signature.inputs),
            Ports("output", described["outputs"], signature.outputs),
            per_request=stateful or described["profiled"],
        )
        compiled._safeort_begin_state(stateful)
    except SafeOrtError as error:
        compiled.close()
        raise as_runtime_error(error) from error.__cause__
    return compiled


def _runtime_model(described: Mapping[str, Any]) -> object:
    ov = vendors.openvino()

    class ExecutionNode(ov.Op):  # type: ignore[misc, name-defined]
        def __init__(self, inputs: Sequence[object], outputs: Sequence[Sequence[object]]) -> None:
            super().__init__(self)
            self.set_arguments(inputs)
            self.set_output_size(len(outputs))
            for index, output in enumerate(outputs):
                self.set_output_type(index, *output)

        def validate_and_infer_types(self) -> None:
            """The constructor has set the types."""

        def visit_attributes(self, visitor: object) -> bool:
            return True

    nodes: list[Any] = []
    for each in described["nodes"]:
        inputs = [nodes[place].output(index) for place, index in each["inputs"]]
        outputs = [(properties.element_type(t), ov.PartialShape(s)) for t, s in each["outputs"]]
        if each["type"] == "Parameter":
            nodes.append(ov.op.Parameter(*outputs[0]))
        elif each["type"] == "Result":
            nodes.append(ov.op.Result(*inputs))
        else:
            nodes.append(ExecutionNode(inputs, outputs))
        nodes[-1].set_friendly_name(each["name"])
        for key, value in each["info"].items():
            nodes[-1].rt_info[key] = value
    results, parameters = (
        [n for n in nodes if type(n) is t] for t in (ov.op.Result, ov.op.Parameter)
    )
    model = ov.Model(results, parameters, described["name"])
    model._safeort_nodes = nodes  # the graph doesn't keep their Python halves alive
    return model
