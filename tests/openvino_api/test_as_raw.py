"""Each program gives the same answers on `safeort.openvino` as on OpenVINO itself."""

import copy
import io
import threading
from queue import SimpleQueue

import numpy as np
import openvino
import pytest
from openvino import Tensor, properties
from openvino.properties import hint

import safeort.openvino

from support import models
from support.openvino_models import X4, A, B, accumulator, doubled, pair, products

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def frozen(value):
    if isinstance(value, Tensor):
        return frozen(value.data)
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tolist()
    if isinstance(value, list | tuple):
        return [frozen(item) for item in value]
    return value


def failure(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return [kind for kind in (KeyError, TypeError, RuntimeError) if isinstance(error, kind)][:1]
    return None


@program
def ports_inputs_and_results(ov, core):
    model = pair()
    model.input(0).node.layout = ov.Layout("NC")
    compiled = core.compile_model(model, "CPU")
    for port in (*compiled.inputs, *compiled.outputs, compiled.input("b"), compiled.output(1)):
        yield port.names, port.any_name, str(port.partial_shape), port.element_type
        yield port.get_node().get_type_name(), str(ov.layout_helpers.get_layout(port))
    request = compiled.create_infer_request()
    read_only = A.copy()
    read_only.flags.writeable = False
    for inputs in (
        [A, B],
        (Tensor(A), B),
        {"b": B, "a": A},
        {0: A.astype(np.float64), 1: B.astype(np.int32)},
        {compiled.input(1): B, compiled.input(0): read_only},
        [np.asfortranarray(A), A[::-1]],
        [A[:0], B[:0]],
        [A.astype(object), B],
        compiled([A, B]),
    ):
        for results in (compiled(inputs), request.infer(inputs), request.results):
            yield results[0], results[-1], results["sum"], results[compiled.output("difference")]
    yield len(results), results.names(), results.to_tuple(), list(results.values())
    yield list(results) == compiled.outputs == request.model_outputs, "total" in results
    yield isinstance(results, ov.utils.data_helpers.OVDict), results.to_dict()[compiled.output(0)]
    yield compiled.infer_new_request([A, B])[0], request.get_compiled_model()([A, B])[0]
    yield [failure(results.__getitem__, key) for key in ("nothing", 2, 1.5)]
    yield [failure(compiled.input, *key) for key in ([], [2], ["nothing"])]
    for wrong in ({"c": A}, [A, np.ones((2, 4), "f")], [A, Tensor(B > 0)], [A, object()]):
        yield failure(compiled, wrong), compiled([A, B])[0]


@program
def ports_are_constant(ov, core):
    compiled = core.compile_model(pair(), "CPU")
    request, results = compiled.create_infer_request(), compiled([A, B])
    for port in (*compiled.inputs, *compiled.outputs, *request.model_inputs, *results):
        yield isinstance(port, ov.ConstOutput), repr(port)[:13], copy.copy(port) == port
    yield results[copy.copy(compiled.output(1))], ov.utils.data_helpers.OVDict(dict(results))[1]
    yield ov.utils.data_helpers.OVDict(dict(results))[compiled.output(0)]


@program
def the_request_behind_calls(ov, core):
    compiled = core.compile_model(accumulator(), "CPU")
    yield compiled._infer_request
    compiled(X4), compiled(X4 + 1)
    request = compiled._infer_request
    yield request.get_input_tensor(), request.results[0], request.query_state()[0].state
    yield compiled(X4)[0], request.get_output_tensor(), request.infer(X4)[0], compiled(X4)[0]
    compiled._infer_request = mine = compiled.create_infer_request()
    yield compiled(X4)[0], mine.infer(X4)[0], compiled.query_state()[0].state
    compiled.reset_state()
    yield mine.infer(X4)[0], compiled._infer_request is mine
    compiled._infer_request = None
    yield compiled._infer_request, compiled(X4)[0]


@program
def a_warm_up_needs_no_inputs(ov, core):
    compiled = core.compile_model(pair((2, 3)), "CPU")
    request, queue = compiled.create_infer_request(), ov.AsyncInferQueue(compiled, 2)
    for run in (request.infer, request.infer, compiled, compiled, compiled.infer_new_request):
        yield run()[0].shape
    for _ in range(3):
        queue.start_async()
    queue.wait_all()
    yield request.infer([A, B])[0], request.infer()[0], compiled([A, B])[0]


@program
def types_that_onnx_lacks(ov, core):
    x, given = (ov.opset13.parameter([16], kind) for kind in (ov.Type.f32, ov.Type.nf4))
    outputs = [ov.opset13.convert(given, np.float32), ov.opset13.convert(x, ov.Type.nf4)]
    request = core.compile_model(ov.Model(outputs, [given, x]), "CPU").create_infer_request()
    request.get_input_tensor(0).data[:] = np.arange(8) * 23
    yield request.infer({1: np.linspace(-1, 1, 16)}).to_tuple(), request.output_tensors
    yield request.get_output_tensor(1).element_type, request.get_output_tensor(1).shape


@program
def tensors_are_written_in_place(ov, core):
    compiled = core.compile_model(pair((2, 3)), "CPU")
    request = compiled.create_infer_request()
    a, total = request.get_tensor("a").data, request.get_output_tensor(0).data
    b, difference = B.copy(), np.zeros((2, 3), "f")
    request.set_tensor(compiled.input(1), Tensor(b, shared_memory=True))
    request.set_output_tensor(1, Tensor(difference, shared_memory=True))
    for k in (1, 2):
        a[:], b[:] = A * k, k
        request.infer()
        yield total, difference, request.get_tensor(compiled.output(0)), request.output_tensors
    request.infer({"a": A + 5})
    yield a, total, request.input_tensors
    request.set_tensors({"a": Tensor(B), "b": Tensor(A)})
    yield request.infer()[1]
    request.set_input_tensors({0: Tensor(A), 1: Tensor(A)})
    yield request.infer()[0]
    yield failure(request.set_input_tensor, 0, Tensor(X4)), failure(request.get_tensor, "c")


@program
def a_shared_input_stays_shared(ov, core):
    request, x = core.compile_model(doubled(), "CPU").create_infer_request(), X4.copy()
    request.infer(x, share_inputs=True)
    request.get_input_tensor().data[0] = 9
    x[1] = 7
    yield x, request.infer()[0]
    request.infer(X4[:2])
    yield request.results[0], request.get_input_tensor()


@program
def tensors_follow_dynamic_shapes(ov, core):
    model = doubled(shape=(-1, 2))
    model.input(0).node.layout = ov.Layout("NC")
    request = core.compile_model(model, "CPU").create_infer_request()
    x = request.get_input_tensor()
    yield tuple(x.shape), tuple(request.get_output_tensor().shape)
    for rows in (1, 50, 2):
        x.shape = [rows, 2]
        x.data[:] = rows
        request.infer()
        y = request.get_output_tensor() if rows == 1 else y  # noqa: F821
        yield y
    request.set_input_tensors([Tensor(np.full((1, 2), k, "f")) for k in (1, 2, 3)])
    yield request.infer()[0]


@program
def each_request_has_a_state(ov, core):
    compiled = core.compile_model(accumulator(), "CPU")
    first, second = compiled.create_infer_request(), compiled.create_infer_request()
    for run in (first.infer, first.infer, second.infer, compiled, compiled, compiled, first.infer):
        yield run(X4)[0]
    (state,) = first.query_state()
    yield state.name, state.state, compiled.query_state()[0].state
    second.query_state()[0].state = state.state
    state.reset()
    yield first.infer(X4)[0], second.infer(X4)[0], compiled.infer_new_request(X4)[0]
    second.reset_state()
    compiled.reset_state()
    second.start_async(X4)
    second.wait()
    yield second.results[0], compiled(X4)[0], first.infer(X4)[0]
    imported = core.import_model(compiled.export_model(), "CPU")
    yield imported(X4)[0], imported(X4)[0], imported.create_infer_request().infer(X4)[0]


@program
def classes_can_be_copied_and_extended(ov, core):
    compiled = core.compile_model(accumulator(), "CPU")
    request = compiled.create_infer_request()
    yield compiled(X4)[0], ov.CompiledModel(compiled)(X4)[0], compiled(X4)[0]
    yield ov.InferRequest(request).infer(X4)[0], request.results[0], request.infer(X4)[0]
    yield ov.InferRequest(compiled.create_infer_request()).infer(X4)[0]
    yield failure(ov.InferRequest, compiled), failure(ov.CompiledModel, request)

    class Mine(ov.Core):
        def __init__(self):
            super().__init__()
            self._plan = self._raw = self._devices = self._open = "mine"

    yield Mine().compile_model(doubled(), "CPU")(X4)[0]


@program
def callbacks(ov, core):
    compiled = core.compile_model(doubled(), "CPU", {"NUM_STREAMS": 2})
    request, seen, done = compiled.create_infer_request(), [], threading.Event()

    def again(userdata):
        seen.append((userdata, request.get_output_tensor().data.copy()))
        request.start_async(X4 + len(seen), userdata + 1) if len(seen) < 3 else done.set()

    request.set_callback(again, 10)
    request.start_async(X4)
    assert done.wait(60)
    request.wait()
    yield seen, request.userdata, request.wait_for(0), request.latency > 0

    queue, found = ov.AsyncInferQueue(compiled, 3), {}
    yield len(queue), len(ov.AsyncInferQueue(compiled)), queue.is_ready(), queue.userdata
    queue.set_callback(lambda request, k: found.update({k: request.get_output_tensor().data + 0}))
    x = X4.copy()
    for k in range(40):
        x[:] = k
        queue.start_async({"x": x}, k)
    queue.wait_all()
    yield [found[k] for k in range(40)]
    yield all(each.results[0][0] == k for each, k in zip(queue, queue.userdata, strict=True))
    queue[queue.get_idle_request_id()].set_input_tensor(Tensor(X4))
    queue.start_async(userdata="set beforehand")
    queue.wait_all()
    yield found["set beforehand"]
    queue.set_callback(lambda request, k: {}[k])
    queue.start_async(X4, 0)
    yield failure(queue.wait_all)


@program
def a_queue_and_its_requests_share_one_callback(ov, core):
    compiled, seen = core.compile_model(doubled(), "CPU"), SimpleQueue()
    queue = ov.AsyncInferQueue(compiled, 1)
    queue.set_callback(lambda request, k: seen.put(k))
    queue.start_async(X4, "the queue's")
    queue.wait_all()
    queue[0].start_async(X4)
    queue[0].wait()
    yield seen.get(timeout=60), seen.get(timeout=60)
    queue[0].set_callback(seen.put, "the request's")
    queue.start_async(X4)
    queue[0].wait()
    yield seen.get(timeout=60)
    request = compiled.create_infer_request()
    request.set_callback(lambda _: 1 / 0, None)
    request.start_async(X4)
    yield failure(request.wait)


@program
def settings(ov, core):
    core.set_property("CPU", {properties.inference_num_threads: 1})
    core.set_property(hint.performance_mode(hint.PerformanceMode.THROUGHPUT))
    config = {hint.inference_precision: ov.Type.f32, properties.enable_profiling: True}
    compiled = core.compile_model(
        pair(), "CPU", config | {"NUM_STREAMS": properties.streams.Num(1)}
    )
    for name in compiled.get_property(properties.supported_properties):
        if name != "NETWORK_NAME" and not failure(compiled.get_property, name):
            yield name, compiled.get_property(name)
    for name in ("FULL_DEVICE_NAME", properties.inference_num_threads, hint.performance_mode):
        yield core.get_property("CPU", name)
    yield core.get_property("CACHE_DIR"), list(core.get_versions("CPU"))
    yield sorted(core.query_model(pair(), "CPU").values())
    yield failure(compiled.get_property, "NOTHING"), failure(compiled.set_property, {"A": 1})
    yield failure(core.compile_model, pair(), "CPU", {"NOTHING": 1})
    yield failure(core.compile_model, pair(), "TPU"), failure(core.compile_model, "no.xml", "CPU")
    request = compiled.create_infer_request()
    request.infer([A, B])
    yield [(p.node_type, p.exec_type, type(p.real_time)) for p in request.profiling_info]
    runtime = compiled.get_runtime_model()
    yield sorted(op.rt_info["layerType"].value for op in runtime.get_ops())
    compiled.release_memory()
    stream = io.BytesIO()
    compiled.export_model(stream)
    yield core.import_model(stream, "CPU")([A, B])["total"]


@program
def models_compile_as_they_stand(ov, core):
    model = core.read_model(models.add(1))
    model.reshape([2])
    steps = ov.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(ov.Type.u8)
    steps.input().preprocess().convert_element_type(ov.Type.f32).scale(2)
    compiled = core.compile_model(steps.build(), "AUTO:CPU")
    model.reshape([7])
    yield compiled(np.array([4, 8]))["y"]
    yield compiled.input().shape == ov.Shape([2]), compiled.get_property("EXECUTION_DEVICES")


@program
def models_keep_what_ir_would_lose(ov, core):
    model = doubled()
    model.output(0).set_names({"x"})
    compiled = core.compile_model(model, "CPU")
    yield compiled.input().names, compiled.output().names, compiled({"x": X4})["x"]
    for device in ("CPU", "NOWHERE"):
        for op in model.get_ops():
            op.rt_info["affinity"] = device
        yield failure(core.compile_model, model, "HETERO:CPU")
    model = products(1)
    for op in model.get_ops():
        op.rt_info["precise_0"] = ""
    yield core.compile_model(model, "CPU")(np.full((64, 64), 1.001, "f"))[0][0, 0]


@program
def other_types(ov, core):
    strings = core.compile_model(doubled(ov.Type.string), "CPU")
    request = strings.create_infer_request()
    yield strings(["a", "née"])[0], request.infer(np.array(["bc"]), decode_strings=False)[0]
    yield request.get_output_tensor().str_data
    for odd in (np.array([b"\xff\xd8a", b"ok"]), np.array([b"a\0\xe4\xb8", b""])):
        for given in (odd, Tensor(odd)):
            yield request.infer(given, decode_strings=False)[0], request.results[0]
            yield request.get_output_tensor().bytes_data, request.get_input_tensor().bytes_data
        yield strings(Tensor(odd), decode_strings=False)[0], strings(odd)[0]
    halves = core.compile_model(doubled(ov.Type.bf16), "CPU")
    yield halves(X4.astype(np.float16))[0].view("u2")
    if ov.__version__ >= "2026.5":  # which converts wider floats
        yield halves(np.linspace(-9, 9, 999))[0].view("u2")


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Setting .precise_0")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_the_same_answers(program, core):
    # Raw deadlocks if a model is freed while its callback's thread still wants the GIL.
    kept = []

    class Keeping(openvino.Core):
        def compile_model(self, *arguments):
            kept.append(super().compile_model(*arguments))
            return kept[-1]

    raw = [frozen(answer) for answer in program(openvino, Keeping())]
    assert [frozen(answer) for answer in program(safeort.openvino, core)] == raw
    kept.clear()
