import gc
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest

import safeort
from safeort import InvalidInputError, OrtValue, StaleHandleError, UnsupportedError

from support import Background
from support.models import FEED, X, add, model, proto, tagged


def test_a_binding_owns_its_inputs_and_gives_its_results_away(load):
    """Hazards 9 and 10."""
    session = load(tagged(1))
    with safeort.IOBinding(session) as binding:
        binding.bind_output("z")
        binding.bind_output("y", "CPU")
        results = []
        for k in range(3):
            binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(np.full(50_000, k, "f")))
            gc.collect()
            litter = [np.full(50_000, 99, "f") for _ in range(4)]
            session.run_with_iobinding(binding)
            results.append(binding.get_outputs()[1].numpy())
            assert (binding.copy_outputs_to_cpu()[0] == k - 1).all()
            del litter
    session.close()
    assert [set(result) for result in results] == [{1}, {2}, {3}]


def test_threads_may_share_a_binding(load):
    session = load(add(1))
    with session.io_binding() as binding:
        binding.bind_output("y")

        def work():
            for _ in range(100):
                binding.bind_cpu_input("x", X.copy())
                session.run_with_iobinding(binding)
                assert binding.copy_outputs_to_cpu()[0].tolist() == [1, 2, 3, 4]

        for call in [Background(work) for _ in range(4)]:
            call.result()


def test_bound_memory_is_read_and_written_in_place(load):
    session = load(add(1))
    x, y = OrtValue.ortvalue_from_numpy(X.copy()), np.zeros(4, np.float32)
    with session.io_binding() as binding:
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(y))
        x.update_inplace(X * 2)
        session.run_with_iobinding(binding)
        assert y.tolist() == [1, 3, 5, 7]
        binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_shape_and_type([3], np.float32))
        with pytest.raises(InvalidInputError, match="doesn't fit"):
            session.run_with_iobinding(binding)
        for mistake in (
            lambda: binding.bind_output("why"),
            lambda: binding.bind_cpu_input("ex", X),
            lambda: binding.bind_cpu_input("x", X.astype(int)),
            lambda: x.update_inplace(X[:2]),
        ):
            with pytest.raises(InvalidInputError):
                mistake()


def test_memory_can_be_bound_by_its_address(load):
    session, y = load(add(1)), np.zeros(4, np.float32)
    with session.io_binding() as binding:
        binding.bind_input("x", "cpu", 0, np.float32, [4], X.ctypes.data)
        binding.bind_output("y", "cpu", 0, np.float32, [4], y.ctypes.data)
        session.run_with_iobinding(binding)
        assert y.tolist() == binding.copy_outputs_to_cpu()[0].tolist() == [1, 2, 3, 4]


def test_a_binding_belongs_to_one_session_and_generation(load, make):
    session = load(add(1))
    with session.io_binding() as binding:
        with pytest.raises(InvalidInputError, match="session"):
            make(add(1)).run_with_iobinding(binding)
        session.swap(add(2))
        for use in (binding.get_outputs, lambda: session.run_with_iobinding(binding)):
            with pytest.raises(StaleHandleError, match="io_binding"):
                use()


def test_types_that_numpy_lacks_travel_as_values(load):
    session = load(
        model(
            "g (bfloat16[N] x) => (float[N] y, bfloat16[N] z)"
            "{y = Cast<to=1>(x) n = Neg(y) z = Cast<to=16>(n)}"
        )
    )
    bits = (X.view(np.uint32) >> 16).astype(np.uint16)
    y, z = session.run_with_ort_values(
        None, {"x": OrtValue.ortvalue_from_numpy_with_onnx_type(bits, 16)}
    )
    assert (y.numpy().tolist(), z.data_type(), z.shape()) == ([0, 1, 2, 3], "tensor(bfloat16)", [4])
    assert session.run(["y"], {"x": z})[0].tolist() == [0, -1, -2, -3]
    with pytest.raises(UnsupportedError, match="run_with_ort_values"):
        session.run(["z"], {"x": z})


def test_run_with_ortvaluevector(load):
    core = onnxruntime.capi.onnxruntime_pybind11_state
    feeds, fetches = core.OrtValueVector(), core.OrtValueVector()
    feeds.push_back(onnxruntime.OrtValue.ortvalue_from_numpy(FEED["x"])._get_c_value())
    cpu = onnxruntime.OrtDevice.make("cpu", 0)._get_c_device()
    load(add(1)).run_with_ortvaluevector(None, ["x"], feeds, ["y"], fetches, [cpu])
    assert fetches[0].numpy().tolist() == [1, 2, 3, 4]


def test_what_comes_from_a_raw_value_keeps_its_array_alive():
    """Hazard 9."""
    array = np.full(1000, 7, np.float32)
    alive = weakref.ref(array)
    view = OrtValue(onnxruntime.OrtValue.ortvalue_from_numpy(array)).numpy()
    del array
    gc.collect()
    assert alive() is not None and (view == 7).all()


def test_a_value_describes_itself_as_onnxruntimes_does():
    for array in (X, np.array(True), np.zeros((0, 3), np.int8), X.astype(np.float16)):
        ours, raw = (
            OrtValue.ortvalue_from_numpy(array),
            onnxruntime.OrtValue.ortvalue_from_numpy(array),
        )
        for method in (
            "shape", "data_type", "element_type", "device_name", "is_tensor", "is_sparse_tensor",
            "is_tensor_sequence", "has_value", "tensor_size_in_bytes",
        ):  # fmt: skip
            assert getattr(ours, method)() == getattr(raw, method)()
    swapped = OrtValue.ortvalue_from_numpy(X.astype(">f4")[::-1])
    assert np.from_dlpack(OrtValue.from_dlpack(swapped)).tolist() == [3, 2, 1, 0]
    assert onnxruntime.InferenceSession(add(1)).run(None, {"x": swapped})[0][0] == 4


def test_a_sparse_output_comes_back_as_on_raw(make):
    values, at = np.array([4, 7], np.float32), np.array([0, 3])
    parts = onnx.numpy_helper.from_array(values, "y"), onnx.numpy_helper.from_array(at)
    source = proto("g () => (sparse_tensor(float[2, 2]) y) {}")
    source.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 2]))
    for new in (onnxruntime.InferenceSession, make):
        (y,) = new(source.SerializeToString()).run_with_ort_values(["y"], {})
        assert y.as_sparse_tensor().values().tolist() == [4, 7]


COUNTER = model("""
    g (float[N] count, float[K] x, int64[1] i) => (float[N] next, int64[1, Z] found, float[1] one)
    <float[1] k = {1}> {
        next = Add(count, k)  least = ReduceMin(next)  scaled = Mul(x, least)
        found = NonZero(scaled)  one = Gather(scaled, i)
    }""")


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_value_that_is_updated_in_place_is_updated_once_for_each_run(make, isolated, size):
    session, x, i = make(COUNTER, isolated=isolated), np.zeros(50_000, "f"), np.zeros(1, "i8")
    count = OrtValue.ortvalue_from_numpy(session.empty(size))
    count.numpy()[:] = 0
    with session.io_binding() as binding:
        binding.bind_ortvalue_input("count", count)
        binding.bind_ortvalue_output("next", count)
        binding.bind_cpu_input("x", x), binding.bind_cpu_input("i", i)
        binding.bind_output("found"), binding.bind_output("one")
        for turn, length in enumerate([40_000] * 4 + [41_000, 42_000], 1):
            x[:length] = 1
            session.run_with_iobinding(binding)
            assert (count.numpy()[0], binding.get_outputs()[1].shape()) == (turn, [1, length])
        i[0] = 99_999
        with pytest.raises(safeort.SafeOrtError):
            session.run_with_iobinding(binding)
        assert count.numpy()[0] <= 7


def test_a_seeded_model_draws_what_it_does_on_raw(make, isolated):
    source = model("""
        g (float[K] x) => (float[Z] y)
        {r = RandomUniformLike <seed = 1.0> (x)  low = Less(r, x)  y = Compress(r, low)}""")
    raw, session = onnxruntime.InferenceSession(source), make(source, isolated=isolated)
    feed = {"x": np.full(200_000, 0.5, np.float32)}
    for _ in range(4):
        assert np.array_equal(session.run(None, feed)[0], raw.run(None, feed)[0])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_scalar_fits_any_place_for_one_element_as_on_raw(make, shape):
    source = model("g (float[N] x) => (float y) {y = ReduceSum<keepdims=0>(x)}")

    def total(session):
        y, binding = np.zeros(shape, "f"), session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y", "cpu", 0, np.float32, shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        return y.item()

    try:
        raw = total(onnxruntime.InferenceSession(source))
    except RuntimeError:
        pytest.skip("this version of onnxruntime needs the exact rank")
    assert total(make(source)) == raw == X.sum()


@pytest.mark.parametrize("misfit", [np.zeros(4, "i"), np.zeros(5, "f")])
def test_a_run_that_is_refused_for_one_place_leaves_the_state_in_another(load, misfit):
    session = load(model("g (float[4] x) => (float[4] y, float[4] z) {y = Neg(x) z = Abs(x)}"))
    state, binding = OrtValue.ortvalue_from_numpy(X.copy()), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    binding.bind_ortvalue_output("z", OrtValue.ortvalue_from_numpy(misfit))
    with pytest.raises(InvalidInputError, match="fit"):
        session.run_with_iobinding(binding)
    assert state.numpy().tolist() == X.tolist()


def test_each_way_to_run_fails_with_the_class_that_raw_does(make):
    source = model("g (float[N] a, float[M] b) => (float[K] y) {y = Add(a, b)}")

    def errors(session, module):
        a, b = (module.OrtValue.ortvalue_from_numpy(np.ones(size, "f")) for size in (2, 3))
        with pytest.raises(Exception, match="broadcast") as unbound:
            session.run_with_ort_values(["y"], {"a": a, "b": b})
        binding, options = session.io_binding(), module.RunOptions()
        binding.bind_ortvalue_input("a", a)
        binding.bind_ortvalue_input("b", a)
        binding.bind_output("y")
        options.terminate = True
        with pytest.raises(Exception, match="terminate") as bound:
            session.run_with_iobinding(binding, options)
        return unbound.value, bound.value

    raw = errors(onnxruntime.InferenceSession(source), onnxruntime)
    for ours, theirs in zip(errors(make(source), safeort), raw, strict=True):
        assert isinstance(ours, type(theirs))
