"""safeort's short cuts don't show: each of these programs gives what it gives on raw."""

import logging
import os
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import safeort
import safeort.testing
from safeort import OrtValue

from support import linux_only, posix_only, script, until
from support.models import X, add, model, proto

BIG = 100_000  # elements: enough for shared memory, and for a guess at an output's shape
SEEDED = """g (int64[1] n, float[4] x) => (float[4] r, float[M] y)
    {r = RandomUniformLike <seed = 7.0> (x)  m = ReduceMax(r)  y = Expand(m, n)}"""


def test_a_bound_value_stays_where_it_is(make, isolated):
    session = make(
        model("g (float[N] a, float[N] b) => (float[N] y) {y = Add(a, b)}"), isolated=isolated
    )
    array = np.full(BIG, 2, np.float32)
    address, value = array.ctypes.data, OrtValue.ortvalue_from_numpy(array)
    del array
    with session.io_binding() as binding:
        binding.bind_ortvalue_input("a", value)
        binding.bind_input("b", "cpu", 0, np.float32, [BIG], address)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert value.data_ptr() == address and (binding.copy_outputs_to_cpu()[0] == 4).all()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("size", [8, BIG])
def test_bindings_that_overlap_do_so_in_a_worker_too(isolate, shared, size):
    """The second node reads half of what the first has just written."""
    source = model("""g (float[N] a, float[N] b) => (float[N] y, float[N] z)
        {y = Neg(a)  top = ReduceMax(y)  z = Add(b, top)}""")

    def play(library, session, memory):
        memory[:] = np.arange(len(memory))
        binding, wrap = session.io_binding(), library.OrtValue.ortvalue_from_numpy
        binding.bind_cpu_input("a", np.ones(size, np.float32))
        binding.bind_cpu_input("b", memory[size // 2 :][:size])
        binding.bind_ortvalue_output("y", wrap(memory[:size]))
        binding.bind_output("z")
        session.run_with_iobinding(binding)
        z = binding.copy_outputs_to_cpu()[1]
        getattr(binding, "close", int)()
        return memory.tolist(), z.tolist()

    session = isolate(source)
    memory = (session.empty if shared else np.empty)(2 * size, np.float32)
    raw = onnxruntime.InferenceSession(source)
    assert play(safeort, session, memory) == play(onnxruntime, raw, memory.copy())


@pytest.mark.parametrize("how", ["array", "view", "address"])
def test_an_update_in_place_is_not_repeated_after_a_neighbours_crash(make, how):
    step = model("""g (float[N] x, int64 n) => (float[N] y, float z) {
        one = Constant <value_float = 1.0> ()  y = Add(x, one)  s = ReduceMax <keepdims = 0> (y)
        z = Loop(n, , s) <body = b (int64 i, bool c, float a) => (bool d, float e)
            {d = Identity(c)  e = Sin(a)}>}""")

    def crash():
        until(lambda: state[-1])
        safeort.testing.crash_next_run(neighbour)
        with pytest.raises(safeort.WorkerCrashedError):
            neighbour.run(None, {"x": X})

    with safeort.WorkerPool() as pool:
        session, neighbour = make(step, isolated=pool), make(add(1), isolated=pool)
        state = session.empty(1000 if how == "view" else BIG)
        state[:] = 0
        with session.io_binding() as binding:
            if how == "address":
                binding.bind_input("x", "cpu", 0, np.float32, state.shape, state.ctypes.data)
            else:
                binding.bind_cpu_input("x", state[:] if how == "view" else state)
            binding.bind_cpu_input("n", np.array(10**9))
            binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(state))
            binding.bind_output("z")
            (thread := threading.Thread(target=crash)).start()
            with pytest.raises(safeort.WorkerCrashedError, match="not repeated"):
                session.run_with_iobinding(binding)
            thread.join()
    assert (state == 1).all()


@pytest.mark.parametrize("form", ["in place", "ort", "function"])
def test_a_seeded_model_is_never_run_twice(isolate, tmp_path, form):
    path, whole = tmp_path / "m.onnx", proto(SEEDED)
    if form == "function":
        draw = helper.make_function(
            "own", "Draw", ["x"], ["r"], [whole.graph.node[0]], whole.opset_import
        )
        whole.functions.append(draw), whole.opset_import.append(helper.make_opsetid("own", 1))
        whole.graph.node[0].CopyFrom(helper.make_node("Draw", ["x"], ["r"], domain="own"))
    onnx.save(whole, path)
    if form == "ort":
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "m.ort")
        onnxruntime.InferenceSession(path, options)
        path = tmp_path / "m.ort"

    def draws(session):
        sizes = [BIG] * 4 + [2 * BIG] * 2
        return [session.run(None, {"n": np.array([n]), "x": X})[0].tolist() for n in sizes]

    session = isolate(path, copy_model=form != "in place")
    assert draws(session) == draws(onnxruntime.InferenceSession(path))


def test_a_failed_bound_run_is_made_once(make, isolated):
    def draws(library, session):
        binding, found = session.io_binding(), []
        for size in (BIG, BIG + 1, BIG):
            binding.bind_cpu_input("n", np.array([size])), binding.bind_cpu_input("x", X)
            binding.bind_output("r")
            y = library.OrtValue.ortvalue_from_numpy(np.empty(BIG, "f"))
            binding.bind_ortvalue_output("y", y)  # a raw binding doesn't keep it alive
            try:
                session.run_with_iobinding(binding)
                found.append(binding.copy_outputs_to_cpu()[0].tolist())
            except RuntimeError:
                found.append(None)
        getattr(binding, "close", int)()
        return found

    raw = draws(onnxruntime, onnxruntime.InferenceSession(model(SEEDED)))
    assert raw[1] is None and draws(safeort, make(model(SEEDED), isolated=isolated)) == raw


def test_a_feed_may_override_an_initializer_again_and_again(make, isolated):
    source = model("g (float[N] x, float[1] k) => (float[N] y) <float[1] k = {1}> {y = Add(x, k)}")
    session, x = make(source, isolated=isolated), np.ones(BIG, np.float32)
    feeds = [{"x": x}] * 4 + [{"x": x, "k": np.full(1, 50, np.float32)}] * 4
    assert [session.run(None, feed)[0][0] for feed in feeds] == [2] * 4 + [51] * 4


@pytest.mark.parametrize("repeats", [1, 5])
def test_a_wrong_guess_at_a_shape_logs_nothing(isolate, caplog, repeats):
    session = isolate(model("g (float[N] x) => (int64[1, K] y) {y = NonZero(x)}"))
    for zeros in [0] * repeats + [5]:
        (y,) = session.run(None, {"x": (np.arange(BIG) >= zeros).astype(np.float32)})
        assert y.shape == (1, BIG - zeros)
    session.close()  # by when all that the worker printed has been logged
    assert [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("element", ["BFLOAT16", "FLOAT8E4M3FN"])
def test_an_initializer_of_a_type_that_numpy_lacks(make, isolated, element):
    kind = getattr(onnx.TensorProto, element)
    whole = proto("g (float[2] x) => (float[2] y) {c = Cast <to = 1> (w)  y = Add(x, c)}")
    whole.graph.initializer.append(helper.make_tensor("w", kind, [2], [0.0, 0.0]))
    bits = np.array([0x3F80, 0x4000], "u2") if element == "BFLOAT16" else np.array([56, 64], "u1")
    with safeort.SessionOptions() as options:
        options.graph_optimization_level = safeort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_initializer("w", OrtValue.ortvalue_from_numpy_with_onnx_type(bits, kind))
        session = make(whole.SerializeToString(), options, isolated=isolated)
    assert session.run(None, {"x": np.zeros(2, np.float32)})[0].tolist() == [1, 2]


def test_weights_that_a_functions_default_attribute_names(make, isolated, tmp_path):
    weights = numpy_helper.from_array(np.full(4, 5, np.float32), "w")
    (tmp_path / "w.bin").write_bytes(weights.raw_data)
    onnx.external_data_helper.set_external_data(weights, "w.bin")
    weights.ClearField("raw_data")
    constant = helper.make_node("Constant", [], ["k"])
    constant.attribute.append(helper.make_attribute_ref("value", onnx.AttributeProto.TENSOR))
    constant.attribute[0].ref_attr_name = "bias"
    whole = proto("g (float[4] x) => (float[4] y) {y = own.Shift(x)}")
    whole.opset_import.append(helper.make_opsetid("own", 1))
    nodes = [constant, helper.make_node("Add", ["x", "k"], ["y"])]
    shift = helper.make_function("own", "Shift", ["x"], ["y"], nodes, whole.opset_import[:1])
    shift.attribute_proto.append(helper.make_attribute("bias", weights))
    whole.functions.append(shift)
    (tmp_path / "m.onnx").write_bytes(whole.SerializeToString())
    session = make(tmp_path / "m.onnx", isolated=isolated)
    os.remove(tmp_path / "w.bin")
    session.swap()  # from the private copy
    assert session.run(None, {"x": X})[0].tolist() == (X + 5).tolist()


def test_every_place_that_can_hold_a_tensor_is_searched():
    from safeort._model.files.onnx_file import OnnxFile

    def paths(message, trail):
        for field in message.fields:
            if field.message_type is onnx.TensorProto.DESCRIPTOR:
                yield [*trail, field]
            elif field.message_type and field not in trail:
                yield from paths(field.message_type, [*trail, field])

    found = list(paths(onnx.ModelProto.DESCRIPTOR, []))
    assert len(found) > 50
    for path in found:
        place = whole = onnx.ModelProto(graph=onnx.GraphProto(name="g"))
        for field in path:
            place = getattr(place, field.name)
            place = place.add() if hasattr(place, "add") else place
        place.data_location = onnx.TensorProto.EXTERNAL
        place.external_data.add(key="location", value="w.bin")
        file = OnnxFile(whole.SerializeToString())
        file.check()
        assert "w.bin" in file.needs, [field.name for field in path]


@posix_only
def test_a_forked_child_flushes_what_c_has_buffered(device, tmp_path):
    code = """
        import ctypes
        with safeort.InferenceSession(add(1), device=DEVICE) as session:
            session.run(None, FEED)
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        if not (pid := os.fork()):
            libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"out.txt", b"w")))
            sys.exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        """
    script(code, cwd=tmp_path, DEVICE=device)
    assert (tmp_path / "out.txt").read_text() == "kept"


@linux_only
def test_threads_stay_within_the_cpu_mask(mode):
    code = """
        allowed = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, allowed)
        with safeort.InferenceSession(add(1), **MODE) as session:
            session.run(None, FEED)
            time.sleep(0.1)  # a thread pins itself as it starts
            for pid in session.worker_pids or [os.getpid()]:
                for thread in psutil.Process(pid).threads():
                    assert os.sched_getaffinity(thread.id) == allowed
        """
    if mode["device"] != "webgpu":  # whose software driver pins threads of its own
        script(code, MODE=mode)


def test_an_empty_tensor_of_a_type_that_numpy_lacks(make, isolated):
    session = make(
        model("g (bfloat16[N] x) => (float[N] y) {y = Cast <to = 1> (x)}"), isolated=isolated
    )
    x = OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(0, "u2"), onnx.TensorProto.BFLOAT16)
    assert session.run(None, {"x": x})[0].shape == (0,)


@pytest.mark.parametrize("size", [4, BIG])
@pytest.mark.parametrize("shared", [False, True])
def test_a_binding_that_repeats_follows_its_arrays(load, size, shared):
    session = load(add(1))
    x, y = ((session.empty if shared else np.empty)(size, np.float32) for _ in "xy")
    with session.io_binding() as binding:
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(y))
        for turn in range(6):
            if turn == 3 and hasattr(os, "fork") and session.worker_pids:
                if not (pid := os.fork()):  # which takes the arrays out of shared memory
                    os._exit(0)
                os.waitpid(pid, 0)
            x[:] = turn
            session.run_with_iobinding(binding)
            assert (y == turn + 1).all()
