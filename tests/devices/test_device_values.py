"""Values that stay on a real GPU between runs."""

import numpy as np
import pytest

import safeort
from safeort import OrtValue, StaleHandleError, WorkerCrashedError

from support import script, until
from support.models import X, add, model

FIXED = model("g (float[4] x) => (float[4] y) <float[1] k = {1}> {t = Add(x, k) y = Mul(t, t)}")
CAPTURING = [("WebGpuExecutionProvider", {"enableGraphCapture": "1"})]


def step(session, binding, value):
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", "webgpu")
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0]


def test_a_value_goes_from_run_to_run_and_from_model_to_model(gpu, make, isolated):
    with safeort.WorkerPool() as pool:
        one, ten = (make(add(k), device="webgpu", isolated=isolated and pool) for k in (1, 10))
        value, seen = OrtValue.ortvalue_from_numpy(X, "webgpu"), []
        with one.io_binding() as first, ten.io_binding() as second:
            for _ in range(3):
                seen.append(value := step(ten, second, step(one, first, value)))
        assert (value.device_name(), value.shape()) == ("webgpu", [4])
        assert [each.numpy()[0] for each in seen] == [11, 22, 33]
        assert make(add(1), isolated=True).run(None, {"x": value})[0][0] == 34


@pytest.mark.parametrize("bound_as", ["input", "output"])
def test_a_result_outlives_the_other_session_whose_value_was_bound(gpu, isolated, bound_as):
    """A native result keeps its native binding, which must not keep the other session's memory.
    glibc overwrites what is freed here, so that any later use of it crashes."""
    code = """
        def run(session, *outputs, x=None, y=None):
            with session.io_binding() as binding:
                binding.bind_ortvalue_input("x", x or safeort.OrtValue.ortvalue_from_numpy(X))
                for name in outputs:
                    binding.bind_output(name, "webgpu")
                if y:
                    binding.bind_ortvalue_output("y", y)
                session.run_with_iobinding(binding)
                return binding.get_outputs()[0]

        with safeort.WorkerPool() as pool:
            mode = {"device": "webgpu", "isolated": ISOLATED and pool}
            one = safeort.InferenceSession(add(1), **mode)
            two = safeort.InferenceSession(tagged(10), **mode)
            pids = pool.pids
            if BOUND_AS == "input":
                result, expected = run(two, "z", x=run(one, "y")), -9
            else:
                result, expected = run(two, "z", y=run(one, "y")), -10
            one.close()
            assert result.numpy()[0] == expected
            del result
            assert [two.run(None, FEED)[0][0] for _ in range(3)] == [10] * 3
            two.close()
            assert pool.pids == pids
        """
    script(code, env={"MALLOC_PERTURB_": "165"}, ISOLATED=isolated, BOUND_AS=bound_as)


def test_graph_capture(gpu, make, isolated):
    with safeort.SessionOptions() as options:
        options.enable_mem_pattern = False
        session = make(FIXED, options, providers=CAPTURING, isolated=isolated)
    x, y = (session.create_ortvalue_from_shape_and_type([4], np.float32, "webgpu") for _ in "xy")
    with session.io_binding() as binding:
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
        for k in range(5):
            x.update_inplace(X + k)
            session.run_with_iobinding(binding)
            assert binding.copy_outputs_to_cpu()[0].tolist() == ((X + k + 1) ** 2).tolist()


def test_values_go_stale_with_their_worker(gpu, isolate):
    session = isolate(add(1), device="webgpu")
    value = OrtValue.ortvalue_from_numpy(X, "webgpu")
    with session.io_binding() as binding:
        result = step(session, binding, value)
        gpu.fail("segv", once=True)
        with pytest.raises(WorkerCrashedError):
            step(session, binding, result)
        for use in (result.numpy, lambda: session.run_with_iobinding(binding)):
            with pytest.raises(StaleHandleError, match="Make it again"):
                use()
        assert step(session, binding, OrtValue.ortvalue_from_numpy(X, "webgpu")).numpy()[0] == 1


def test_a_value_is_bound_by_its_address_and_freed_when_dropped(gpu, isolate):
    session = isolate(add(1), device="webgpu", workers=2)
    value = OrtValue.ortvalue_from_numpy(X, "webgpu")
    ledger = value._safeort_content.process.ledger
    with session.io_binding() as binding:
        binding.bind_input("x", "webgpu", 0, np.float32, [4], value.data_ptr())
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0][0] == 1
    del value
    until(lambda: not ledger.holds_device_values())


def test_the_host_of_a_resident_value_loads_no_runtime(gpu):
    script("""
        with safeort.InferenceSession(add(1), device="webgpu", isolated=True) as session:
            assert safeort.OrtValue.ortvalue_from_numpy(X, "webgpu").numpy()[3] == 3
        assert "onnxruntime" not in sys.modules
        """)


def test_a_warmup_does_not_get_in_the_way_of_graph_capture(gpu, make, isolated):
    session = make(FIXED, providers=CAPTURING, isolated=isolated, warmup={"x": X})
    session.swap(FIXED, warmup={"x": X})
    assert session.device == "webgpu"


@pytest.mark.parametrize("fault", ["lost", "segv", "hang"])
def test_a_fault_that_shows_only_when_a_value_is_read_is_recovered_from(gpu, isolated, fault):
    if fault != "lost" and not isolated:
        pytest.skip("only a worker survives that")
    code = """
        import warnings
        from support import gpu
        warnings.simplefilter("ignore", safeort.FallbackWarning)
        timeout = 2 if FAULT == "hang" else None
        session = safeort.InferenceSession(
            add(1), device=["webgpu", "cpu"], isolated=ISOLATED, timeout=timeout, warmup=FEED
        )
        def step(fault=None):
            with session.io_binding() as binding:
                binding.bind_ortvalue_input("x", safeort.OrtValue.ortvalue_from_numpy(X, "webgpu"))
                binding.bind_output("y", "webgpu")
                session.run_with_iobinding(binding)
                if fault:
                    gpu.fail(fault, once=True)
                return binding.copy_outputs_to_cpu()[0][0]
        outcomes = []
        for turn in range(8):
            try:
                outcomes.append(step(FAULT if turn == 1 else None))
            except safeort.SafeOrtError as error:
                outcomes.append(error)
        assert outcomes[0] == outcomes[-1] == outcomes[-2] == 1 != outcomes[1], outcomes
        assert session.stats().crashes == (FAULT == "segv")
        """
    script(code, ISOLATED=isolated, FAULT=fault)


def test_values_follow_a_session_that_does_without_their_device(make, isolated):
    with safeort.testing.fake_device("cuda"):
        session = make(add(1), device=["cuda", "cpu"], isolated=isolated)
        with session.io_binding() as binding:
            binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(X, "cuda"))
            binding.bind_output("y", "cuda")
            session.run_with_iobinding(binding)
            assert binding.get_outputs()[0].numpy()[0] == 1
        made = session.create_ortvalue_from_shape_and_type([4], np.float32, "cuda")
        assert made.device_name() == "cpu"


@pytest.mark.parametrize("device", ["cpu", "openvino:CPU"], ids=["ort", "ov"])
def test_a_value_is_copied_for_a_session_that_cannot_reach_it(gpu, isolated, device):
    code = """
        pool = ISOLATED and safeort.WorkerPool()
        on_gpu = safeort.InferenceSession(add(3), device="webgpu", isolated=pool)
        on_cpu = safeort.InferenceSession(add(3), device=DEVICE, isolated=pool)
        binding = on_gpu.io_binding()
        binding.bind_cpu_input("x", X), binding.bind_output("y", "webgpu")
        on_gpu.run_with_iobinding(binding)
        if not ISOLATED:
            import onnxruntime
            raw = onnxruntime.InferenceSession(add(3), providers=["CPUExecutionProvider"])
            with pytest.raises(safeort.UnsupportedError, match="numpy"):
                raw.run_with_ort_values(None, {"x": binding.get_outputs()[0]})
        made = safeort.OrtValue.ortvalue_from_numpy(X + 3, "webgpu")
        for value in binding.get_outputs()[0], made:
            assert on_cpu.run(None, {"x": value})[0].tolist() == (X + 6).tolist()
            other = on_cpu.io_binding()
            other.bind_input("x", "webgpu", 0, np.float32, [4], value.data_ptr())
            other.bind_ortvalue_output("y", value)
            for turn in (1, 2, 3):
                on_cpu.run_with_iobinding(other)
                assert value.numpy().tolist() == (X + 3 + 3 * turn).tolist()
            other.bind_input("x", "webgpu", 0, np.float32, [2], 64)
            with pytest.raises(safeort.UnsupportedError, match="Bind an OrtValue"):
                on_cpu.run_with_iobinding(other)
        """
    script(code, ISOLATED=isolated, DEVICE=device)


@pytest.mark.parametrize("devices", [["webgpu"], ["webgpu", "cpu"]], ids=["alone", "with the cpu"])
def test_a_value_from_before_a_lost_device_raises_one_of_our_errors(gpu, devices):
    code = """
        from support import gpu
        session = safeort.InferenceSession(add(1), device=DEVICES)
        value = safeort.OrtValue.ortvalue_from_numpy(X, "webgpu")
        gpu.fail("lost", once=True)
        assert session.run(None, FEED)[0][0] == 1
        for use in lambda: session.run(None, {"x": value}), value.numpy:
            with pytest.raises(safeort.SafeOrtError):
                use()
        assert session.run(None, FEED)[0][0] == 1
        """
    script(code, DEVICES=devices)


def test_a_forked_child_is_refused_its_parents_value(gpu):
    script("""
        session = safeort.InferenceSession(add(1), device="webgpu")
        value = safeort.OrtValue.ortvalue_from_numpy(X, "webgpu")
        if not (pid := os.fork()):
            for use in lambda: session.run(None, {"x": value}), value.numpy:
                with pytest.raises(safeort.StaleHandleError, match="fork"):
                    use()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        """)


def test_the_addresses_of_two_workers_values_never_meet(gpu, isolate):
    sessions = [isolate(add(0), device="webgpu") for _ in range(2)]
    values = [s.create_ortvalue_from_shape_and_type([4], np.float32, "webgpu") for s in sessions]
    addresses = [value.data_ptr() for value in values]
    for k, value in enumerate(values):
        value.update_inplace(X + k)
    with sessions[0].io_binding() as binding:
        binding.bind_output("y")
        for k, address in enumerate(addresses):
            binding.bind_input("x", "webgpu", 0, np.float32, [4], address)
            sessions[0].run_with_iobinding(binding)
            assert binding.copy_outputs_to_cpu()[0][0] == k
        with pytest.raises(safeort.InvalidInputError, match="whole"):
            binding.bind_input("x", "cpu", 0, np.float32, [2], addresses[0] + 8)
