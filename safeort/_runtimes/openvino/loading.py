"""Loading a recipe into OpenVINO."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from safeort._base import sync, vendors
from safeort._base.control import Control
from safeort._base.raw_errors import also, translate
from safeort._model.files import in_memory, staging
from safeort._model.files.onnx_file import MalformedError, OnnxFile, Unread
from safeort._model.files.snapshot import Snapshot
from safeort._model.recipe import Recipe, Target
from safeort._model.settings import PROVIDER_CALLS, Environment, Settings
from safeort._model.signature import Placement, Port, Signature
from safeort._runtimes.failures import describe
from safeort._runtimes.openvino import cache, compiling, core
from safeort._runtimes.openvino.native_types import (
    Compiled,
    Core,
    Graph,
    Model,
)
from safeort._runtimes.openvino.requests import Requests
from safeort._runtimes.openvino.running import OpenVinoBackend
from safeort._runtimes.openvino.tensors import TYPE_NAMES
from safeort._runtimes.protocol import Backend
from safeort._runtimes.serialized import Serialized
from safeort.errors import ModelLoadError, SafeOrtError, UnsupportedError

_OVERRIDE = "add_free_dimension_override_by_name"
_NO_MAPPING = {"ENABLE_MMAP": False}  # a mapped file that changes takes the weights with it
_PYTHON_ADVICE = (
    "\nIf that operation is written in Python, it exists only in the process that made the model. "
    "Run the model there, with isolated=False."
)


def load(recipe: Recipe, target: Target, control: Control) -> Backend:
    snapshot, plan = recipe
    _refuse_unsupported(snapshot, plan.options)
    token = object()
    try:
        core.Threads.loading[token] = None
        backend = _load(recipe, target, control)
        for method, arguments in plan.setup:
            if method == "set_property":  # the others are onnxruntime's
                backend.call(method, arguments, None)
    except SafeOrtError:
        raise
    except (RuntimeError, MemoryError, OSError, ValueError) as error:
        error.__traceback__ = None  # its frames would keep the Core and its threads alive
        message, raw = snapshot.explain(target.name, describe(error))
        if snapshot.path is None and "from unsupported opset" in str(error):
            message += _PYTHON_ADVICE
        raise translate(ModelLoadError, message, error, *raw or ["Fail"]) from error
    finally:
        core.Threads.loading.pop(token, None)
    # A stateful model's state lives in its one request.
    return Serialized(backend, sync.Lock()) if backend.placement.stateful else backend


def _refuse_unsupported(snapshot: Snapshot, options: Settings) -> None:
    known = (_OVERRIDE, *PROVIDER_CALLS, *compiling.CALLS)
    used = [method for method, _ in options.calls if method not in known]
    used += [n for n in ("enable_profiling", "optimized_model_filepath") if options.values.get(n)]
    if snapshot.format == "ort":
        used.append("The .ort model format")
    if used:
        raise UnsupportedError(
            f"{used[0]} belongs to ONNX Runtime, and OpenVINO has no equivalent. Leave it out, or "
            'use device="cpu".'
        )


def _load(recipe: Recipe, target: Target, control: Control) -> OpenVinoBackend:
    snapshot, options = recipe.snapshot, recipe.plan.options
    lease, asked = compiling.lease_for(options.calls), compiling.asked(options)
    if asked and asked.method == "import_model":
        importer = asked.bind(lease.core, snapshot.model.read(), target)
        return _backend(importer, None, None, target, asked, lease)
    declared = _declared(snapshot)
    model, weights = _read(lease.core, snapshot)
    _refuse_string_identity(model)

    declared = declared and _override_dimensions(model, declared, options)
    control.check()
    if asked:
        compile_model = asked.bind(lease.core, model, target)
    else:
        compile_model = _compiler(lease.core, model, _device(target), recipe)
    return _backend(compile_model, model, declared, target, asked, (weights, lease))


def _device(target: Target) -> str:
    return "CPU" if target.fake else target.name.partition(":")[2]


def _compiler(ov_core: Core, model: Model, device: str, recipe: Recipe) -> Callable[[], Compiled]:
    properties = _properties(device, recipe.plan.options)
    if folder := properties.get("CACHE_DIR"):
        properties["CACHE_DIR"] = os.path.join(recipe.plan.cwd or "", str(folder))
        given = ov_core, model, device, properties, recipe.snapshot.digest()
        return functools.partial(cache.compile_model, *given)
    return functools.partial(ov_core.compile_model, model, device, properties)


def _backend(
    compile_model: Callable[[], Compiled],
    model: Model | None,
    declared: Signature | None,
    target: Target,
    asked: compiling.Compilation | None,
    keep: object,
) -> OpenVinoBackend:
    """`model` is None for one that is imported."""
    on_cpu = "CPU" in (asked.device(target) if asked else _device(target))
    dynamic = None if model is None else model.is_dynamic()
    virtual = bool(asked and asked.virtual)
    requests = Requests(compile_model, on_cpu=on_cpu, dynamic=dynamic, virtual=virtual)
    name = "" if model is None else model.get_friendly_name()
    declared = declared or Signature((), (), (), {"graph_name": name})
    providers = {"OpenVINOExecutionProvider": {"device_type": _device(target)}}
    placement = Placement(target.name, providers, requests.stateful)
    signature = _signature(requests.compiled if model is None else model, declared)
    return OpenVinoBackend(requests, signature, placement, keep, for_session=asked is None)


def _read(ov_core: Core, snapshot: Snapshot) -> tuple[Model, object]:
    """The model, and the weights that it points into."""
    if (model := in_memory.native(snapshot)) is not None:
        return model, None
    if not snapshot.copied:
        return _read_in_place(ov_core, snapshot), None
    if snapshot.format == "ir":
        weights = np.require(np.frombuffer(snapshot.weights.view(), np.uint8), requirements="W")
        tensor = vendors.openvino().Tensor(weights, shared_memory=True)
        return in_memory.restore(ov_core.read_model(snapshot.model.read(), tensor)), weights
    if not snapshot.files and not (snapshot.nested and snapshot.path):
        return ov_core.read_model(snapshot.model.read()), None
    if snapshot.path is not None:
        with contextlib.suppress(OSError):  # the temp folder is full or read-only
            stage, path = staging.stage(snapshot)
            try:
                return ov_core.read_model(path, config=_NO_MAPPING), None
            finally:
                stage.remove()
    if whole := snapshot.inlined():
        return ov_core.read_model(whole), None
    return _read_in_place(ov_core, snapshot), None


def _read_in_place(ov_core: Core, snapshot: Snapshot) -> Model:
    if path := staging.in_place(snapshot):
        model = ov_core.read_model(path, config=_NO_MAPPING)
    else:
        # From bytes, OpenVINO looks for weights in the working folder only.
        model = ov_core.read_model(snapshot.copy().inlined() or snapshot.model.read())
    snapshot.check_sources()
    return model


def _declared(snapshot: Snapshot) -> Signature | None:
    """What an ONNX model says of itself, much of which OpenVINO doesn't keep."""
    if snapshot.format != "onnx":
        return None
    with contextlib.ExitStack() as stack, contextlib.suppress(MalformedError):
        path = None if snapshot.copied else staging.in_place(snapshot)
        data = Unread(stack.enter_context(open(path, "rb"))) if path else snapshot.model.view()
        file = OnnxFile(data)
        _refuse_new_opset(file, snapshot)
        return file.signature()
    return None


def _refuse_new_opset(file: OnnxFile, snapshot: Snapshot) -> None:
    """OpenVINO reads an opset that it has never heard of as if it were the latest that it has."""
    year = int(vendors.openvino().__version__[:4])
    newest = 30 + 4 * max(0, year - 2026)  # ONNX had reached 29 in 2026, at about four a year
    if (opset := file.opsets().get("", 0)) > newest:
        raise also(
            ModelLoadError,
            f"The model {snapshot.label} uses opset {opset}, which is newer than this OpenVINO. "
            "Upgrade openvino, or export the model with an older opset.",
            "Fail",
        )


def _refuse_string_identity(model: Model) -> None:
    string = vendors.openvino().Type.string
    if any(port.get_element_type() == string for port in model.outputs) and any(
        op.get_type_name() == "Identity" and op.get_output_element_type(0) == string
        for op in model.get_ops()
    ):
        raise RuntimeError("OpenVINO corrupts its heap when Identity copies strings")


def _override_dimensions(model: Model, declared: Signature, options: Settings) -> Signature:
    sizes: dict[object, int] = dict(options.arguments(_OVERRIDE))
    if not sizes:
        return declared

    def fixed(ports: tuple[Port, ...]) -> tuple[Port, ...]:
        return tuple(p._replace(shape=tuple(sizes.get(d, d) for d in p.shape)) for p in ports)

    inputs = fixed(declared.inputs)
    shapes = {
        new.name: [d if isinstance(d, int) else -1 for d in new.shape]
        for old, new in zip(declared.inputs, inputs, strict=True)
        if old != new
    }
    if shapes:
        model.reshape(shapes)
    return declared._replace(inputs=inputs, outputs=fixed(declared.outputs))


def _signature(model: Graph, declared: Signature) -> Signature:
    """OpenVINO's ports, in its order, described as onnxruntime would describe them."""

    def ports(found: Any, known: tuple[Port, ...], kind: str) -> tuple[Port, ...]:
        described: list[Port] = []
        for index, port in enumerate(found):
            names = port.get_names() - {each.name for each in described}
            node = port.get_node().get_friendly_name().partition("/sink_port")[0]
            match = next((each for each in known if each.name in names), None)
            if match is None and len(known) == len(found):
                match = known[index]
            name = node if node in names else min(names, default=f"{kind}_{index}")
            shape = port.get_partial_shape()
            sizes = [] if shape.rank.is_dynamic else list(shape)
            element = port.get_element_type().get_type_name()
            inferred = Port(
                match.name if match else name,
                f"tensor({TYPE_NAMES.get(element, element)})",
                tuple(size.get_length() if size.is_static else None for size in sizes),
            )
            described.append(
                inferred._replace(shape=match.shape) if match and match.shape else inferred
            )
        return tuple(described)

    return Signature(
        ports(model.inputs, declared.inputs, "input"),
        ports(model.outputs, declared.outputs, "output"),
        (),  # OpenVINO folds initializers into the graph
        declared.metadata,
    )


def _properties(device: str, options: Settings) -> dict[str, object]:
    properties: dict[str, object] = {}
    if device != "NPU":  # which has one precision
        properties["EXECUTION_MODE_HINT"] = "ACCURACY"  # the default is bf16 or f16 on many devices
    threads = Environment.settings.threads or options.values.get("intra_op_num_threads")
    if threads and device == "CPU":
        properties["INFERENCE_NUM_THREADS"] = threads
    for scope in ("", device.partition(".")[0]):
        for key, value in options.entries.items():
            match key.upper().split("."):
                case ["OPENVINO", *where, name] if "".join(where) == scope:
                    properties[name] = value
    return properties
