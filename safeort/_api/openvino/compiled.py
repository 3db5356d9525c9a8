"""CompiledModel."""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any

from safeort._api.openvino import conversion
from safeort._api.openvino.base import (
    OpenVinoHandle,
    as_runtime_error,
    control_for,
    invoke,
    perform,
)
from safeort._api.openvino.conversion import ModelPorts
from safeort._api.openvino.ports import Ports
from safeort._api.openvino.request import InferRequest, open_request
from safeort._api.openvino.states import States, VariableState
from safeort._base import vendors
from safeort._base.control import Companion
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
        given = conversion.gather(ports.inputs, inputs)
        if len(given) < len(ports.inputs.natives):
            conversion.require(ports.inputs, given)
        state = self._safeort_state
        if state is not None:
            self._safeort_states.before_run()
        control = None if state is None else control_for(slot.current.model.timeout, state)
        outputs = perform(slot, ports.call(given, {}), control)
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
        self._safeort_live()
        return self._safeort_states.query(self)

    def reset_state(self) -> None:
        """Clear the state that calling the model itself uses."""
        self._safeort_live()
        self._safeort_states.reset()

    def get_property(self, property: str) -> Any:
        """One of the compiled model's properties."""
        return properties.native(self._safeort_invoke("get_property", str(property)))

    def set_property(self, properties: Mapping[str, object] | tuple[str, object]) -> None:
        """Change properties, where the device allows that."""
        given = dict([properties] if isinstance(properties, tuple) else properties)
        self._safeort_invoke("set_property", plain(given))

    def export_model(self, model_stream: io.BytesIO | None = None) -> io.BytesIO | None:
        """The model in the form that `Core.import_model` takes, or else write that to a stream."""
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
