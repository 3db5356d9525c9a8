"""What can be asked of a compiled model or one of its requests besides a run, as plain data."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from safeort._base import vendors
from safeort._model.plain import Json
from safeort._model.values import (
    HostTensor,
)
from safeort._runtimes.openvino import properties, tensors
from safeort._runtimes.openvino.native_types import (
    Compiled,
    Request,
    Variable,
)

Method = Callable[..., object]


def _ports(compiled: Compiled) -> Json:
    layout_of = vendors.openvino().layout_helpers.get_layout

    def described(port: Any) -> Json:
        node, layout = port.get_node(), layout_of(port)
        source = node.input_value(0).get_node() if node.get_input_size() else node
        return {
            "names": sorted(port.get_names()),
            "type": port.get_element_type().get_type_name(),
            "shape": port.get_partial_shape().to_string(),
            "layout": None if layout.empty else layout.to_string(),
            "node": node.get_friendly_name(),
            "source": source.get_friendly_name(),
        }

    known = "PERF_COUNT" in compiled.get_property("SUPPORTED_PROPERTIES")
    return {
        "profiled": not known or compiled.get_property("PERF_COUNT") not in (False, "NO"),
        "inputs": list(map(described, compiled.inputs)),
        "outputs": list(map(described, compiled.outputs)),
    }


def _set_property(compiled: Any, given: dict[str, object]) -> None:
    compiled.set_property({name: properties.native(value) for name, value in given.items()})


def _export(compiled: Any) -> bytes:
    exported = compiled.export_model()
    return exported if isinstance(exported, bytes) else bytes(exported.getvalue())


def _runtime_model(compiled: Any) -> Json:
    model = compiled.get_runtime_model()
    ops = model.get_ordered_ops()
    places = {op.get_name(): place for place, op in enumerate(ops)}
    nodes = [
        {
            "name": op.get_friendly_name(),
            "type": op.get_type_name(),
            "inputs": [[places[v.get_node().get_name()], v.get_index()] for v in op.input_values()],
            "outputs": [
                [port.get_element_type().get_type_name(), port.get_partial_shape().to_string()]
                for port in op.outputs()
            ],
            "info": {key: v for key, any_ in op.rt_info.items() if isinstance(v := _of(any_), str)},
        }
        for op in ops
    ]
    return {"name": model.get_friendly_name(), "nodes": nodes}


def _of(value: object) -> object:
    return getattr(value, "value", value)


def _profile(request: Request) -> Json:
    tick = timedelta(microseconds=1)
    return [
        [
            p.status.name,
            p.real_time // tick,
            p.cpu_time // tick,
            p.node_name,
            p.exec_type,
            p.node_type,
        ]
        for p in request.profiling_info
    ]


def _variable(request: Request, name: str) -> Variable:
    return next(state for state in request.query_state() if state.name == name)


def _set_state(request: Request, name: str, value: HostTensor) -> None:
    _variable(request, name).state = tensors.copy_of(value)


def _reset(request: Request) -> None:
    for state in request.query_state():
        state.reset()


OF_MODEL: dict[str, Method] = {
    "ports": _ports,
    "get_property": lambda compiled, name: properties.plain(compiled.get_property(name)),
    "set_property": _set_property,
    "export_model": _export,
    "get_runtime_model": _runtime_model,
    "release_memory": lambda compiled: compiled.release_memory(),
}
OF_REQUEST: dict[str, Method] = {
    "get_profiling_info": _profile,
    "query_state": lambda request: [state.name for state in request.query_state()],
    "get_state": lambda request, name: tensors.read(_variable(request, name).state),
    "set_state": _set_state,
    "reset_variable": lambda request, name: _variable(request, name).reset(),
    "reset_state": _reset,
}
