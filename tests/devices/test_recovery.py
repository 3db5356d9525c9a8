"""Coming back from each way in which a real GPU driver fails.

A fault in-process spoils the device for the whole process, so those tests are scripts.
"""

import contextlib
import json

import numpy as np
import pytest

import safeort
from safeort import DeadlineError, FallbackWarning, InferenceError, WorkerCrashedError
from safeort._workers.host import abandoned

from support import Background, posix_only, script, until
from support.models import FEED, add, model

PAIR = model("g (float[N] a, float[M] b) => (float[K] y) {y = Add(a, b)}")
BIG = "{'x': np.zeros(8_000_000, 'f')}"


def pair(n, m):
    return {"a": np.ones(n, np.float32), "b": np.ones(m, np.float32)}


def on_gpu(code, isolated, **values):
    prelude = """
        import warnings, pytest
        from support import gpu
        warnings.simplefilter("ignore", safeort.FallbackWarning)
        events = []
        def make(source, device="webgpu", **more):
            more |= dict(device=device, isolated=ISOLATED, on_event=events.append)
            return safeort.InferenceSession(source, **more)
        def kinds():
            return [event.kind for event in events]
        """
    script(prelude.rstrip(" ") + code, ISOLATED=isolated, **values)


def test_a_lost_device_costs_no_error_if_there_is_a_next_one(gpu, isolated):
    code = """
        session = make(add(1), ["webgpu", "cpu"])
        session.run(None, FEED)
        gpu.fail("lost")
        calls = [Background(session.run, None, {"x": X + k}) for k in range(3)]
        assert [call.result()[0][0] for call in calls] == [1, 2, 3]
        assert session.device == "cpu" and session.stats().failures == 0
        assert "fell_back" in kinds()
        """
    on_gpu(code, isolated)


def test_with_no_next_device_it_comes_back_when_the_device_does(gpu, isolated):
    code = """
        session = make(add(1))
        session.run(None, FEED)
        gpu.fail("lost")
        for _ in range(2):
            with pytest.raises(safeort.SafeOrtError):
                session.run(None, FEED)
        gpu.mend()
        assert session.run(None, FEED)[0][0] == 1 and session.device == "webgpu"
        gpu.fail("lost", once=True)
        assert session.run(None, FEED)[0][0] == 1 and session.device == "webgpu"
        """
    on_gpu(code, isolated)


def test_a_large_request_succeeds_once_memory_is_back(gpu, isolated):
    code = f"""
        session = make(add(1))
        session.run(None, FEED)
        gpu.fail("memory")
        with pytest.raises(safeort.SafeOrtError):
            session.run(None, {BIG})
        gpu.mend()
        assert (session.run(None, {BIG})[0] == 1).all() and session.device == "webgpu"
        """
    on_gpu(code, isolated)


@pytest.mark.parametrize("way", ["run", "by name", "by value", "by address", "in place"])
def test_an_input_that_failed_to_upload_is_not_replaced_by_old_memory(gpu, isolated, way):
    """Raw's `run` reports that failure, but its binding doesn't, and computes on what was there."""
    code = """
        session, x, y = make(add(1)), np.zeros(90_000, "f"), np.zeros(90_000, "f")
        binding = session.io_binding()
        if WAY == "by address":
            binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
            binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        elif WAY in ("by value", "in place"):
            y = x if WAY == "in place" else y
            binding.bind_ortvalue_input("x", safeort.OrtValue.ortvalue_from_numpy(x))
            binding.bind_ortvalue_output("y", safeort.OrtValue.ortvalue_from_numpy(y))
        else:
            binding.bind_cpu_input("x", x)
            binding.bind_output("y")

        def answer():
            if WAY == "run":
                return session.run(None, {"x": x})[0]
            session.run_with_iobinding(binding)
            return binding.copy_outputs_to_cpu()[0]

        for step in range(0, 80, 10):
            if step == 50:
                gpu.fail("memory", once=True)
            x[:] = step
            assert (answer() == step + 1).all(), step
        assert gpu.struck() and session.device == "webgpu"
        """
    on_gpu(code, isolated, WAY=way)


@pytest.mark.parametrize("bound", [False, True])
def test_a_failed_upload_is_noticed_beside_device_values_and_bfloat16(gpu, isolated, bound):
    code = """
        session = make(model('''g (float[N] x, float[1] k) => (float[N] y, bfloat16[N] z)
            {y = Add(x, k) z = Cast<to=16>(y)}'''))
        k = session.create_ortvalue_from_shape_and_type([1], np.float32, "webgpu")
        k.update_inplace(np.ones(1, "f"))
        x, binding = np.zeros(90_000, "f"), session.io_binding()
        feed = {"x": safeort.OrtValue.ortvalue_from_numpy(x), "k": k}
        for name, value in feed.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("y"), binding.bind_output("z")

        def answer():
            if not BOUND:
                return session.run_with_ort_values(None, feed)[0].numpy()
            session.run_with_iobinding(binding)
            return binding.get_outputs()[0].numpy()

        for step in range(0, 60, 10):
            if step == 50:
                gpu.fail("memory", once=True)
            x[:] = step
            try:
                assert (answer() == step + 1).all(), step
            except safeort.SafeOrtError:  # recovering may take `k` with it
                assert step == 50
        assert gpu.struck()
        """
    on_gpu(code, isolated, BOUND=bound)


def test_a_session_keeps_neither_the_feed_that_lost_its_gpu_nor_what_was_unbound(gpu, isolated):
    code = """
        import gc, weakref
        def is_freed():
            gc.collect()
            return held() is None
        session, x = make(add(1), device=["webgpu", "cpu"]), np.zeros(90_000, "f")
        binding, held = session.io_binding(), weakref.ref(x)
        binding.bind_cpu_input("x", x), binding.bind_output("y", "webgpu")
        session.run_with_iobinding(binding)
        binding.clear_binding_outputs()
        binding.bind_cpu_input("x", X), binding.bind_output("y")
        for _ in range(2):  # what one run drops on a device, the next one frees
            session.run_with_iobinding(binding)
        del x
        until(is_freed, 10)

        held = weakref.ref(x := np.zeros(90_000, "f"))
        gpu.fail("lost")
        assert (session.run(None, {"x": x})[0] == 1).all() and session.device == "cpu"
        del x
        until(is_freed, 10)
        """
    on_gpu(code, isolated)


def test_bad_requests_are_cheap_and_keep_the_gpu(gpu, make, isolated, monkeypatch):
    from safeort._engine.admission.loader import Loader

    events, trials, load_aside = [], [], Loader.load_for_trial
    monkeypatch.setattr(Loader, "load_for_trial", lambda *a: trials.append(1) or load_aside(*a))
    session = make(PAIR, device=["webgpu", "cpu"], isolated=isolated, on_event=events.append)
    pids = session.worker_pids
    for size in range(3, 60):
        with pytest.raises(InferenceError):
            session.run(None, pair(size, size + 1))
        assert session.run(None, pair(size, 1))[0].tolist() == [2] * size
    assert (session.device, session.worker_pids) == ("webgpu", pids)
    assert [event.kind for event in events] == ["loaded"] and len(trials) <= 2


@pytest.mark.parametrize("fault", ["segv", "abort"])
def test_a_driver_crash_is_reported_with_all_that_a_vendor_needs(gpu, isolate, fault):
    session = isolate(add(1), device="webgpu", name="café")
    gpu.fail(fault, once=True)
    with pytest.raises(WorkerCrashedError, match="'café' on webgpu") as caught:
        session.run(None, {"x": np.full(7, 424242, np.float32)})
    error, report = caught.value, json.loads(caught.value.to_json())
    assert "vulkan" in error.module and error.module in str(error).splitlines()[0]
    assert any("onnxruntime" in frame for frame in error.native_stack)
    assert report["inputs"] == {"x": {"type": "float32", "shape": [7]}}
    assert report["model"]["id"] and report["system"]["packages"]["onnxruntime"]
    assert "driver" in report and "424242" not in error.to_json()
    assert session.run(None, FEED)[0][0] == 1


def test_a_crash_while_freeing_is_only_an_event(gpu, isolate):
    events = []
    session = isolate(add(1), device="webgpu", on_event=events.append)
    session.run(None, FEED)
    gpu.fail("free")
    session.close()
    assert [event.kind for event in events] == ["loaded", "crashed", "closed"]
    assert events[1].error.phase == "close"


def serve(session, until_done, **keywords):
    """Run until `until_done(the number served)`, and return how many were late."""
    served = missed = 0

    def step():
        nonlocal served, missed
        try:
            served += session.run(None, FEED, **keywords)[0][0] == 1
        except DeadlineError:
            missed += 1
        return until_done(served)

    until(step, timeout=90)
    return missed


def test_a_device_that_keeps_hanging_is_left(gpu, isolate, monkeypatch):
    monkeypatch.setattr(abandoned, "PATIENCE", 0.5)
    events = []
    session = isolate(add(1), device=["webgpu", "cpu"], timeout=0.2, on_event=events.append)
    serve(session, bool)
    gpu.fail("hang")
    with pytest.warns(FallbackWarning, match="took too long"):
        serve(session, bool)
    hung = [event.error for event in events if event.kind == "hung"]
    assert session.device == "cpu" and session.stats().crashes == 0
    assert any("vulkan" in frame for frame in hung[-1].native_stack)
    assert json.loads(hung[-1].to_json())["device"] == "webgpu"


def test_a_deadline_that_is_too_tight_condemns_nothing(gpu, isolate):
    source = model("g (float[N, N] x) => (float[N, N] y) {y = MatMul(x, x)}")
    session = isolate(source, device=["webgpu", "cpu"])
    feed = {"x": np.eye(700, dtype=np.float32)}
    for _ in range(8):
        with pytest.raises(DeadlineError):
            session.run(None, feed, timeout=0.005)
        session.run(None, {"x": np.eye(2, dtype=np.float32)})
    assert session.device == "webgpu" and session.stats().restarts <= 1


@pytest.mark.parametrize("warmup", [None, FEED], ids=["cold", "warmed"])
def test_one_late_frame_does_not_starve_the_rest(gpu, isolate, warmup):
    session = isolate(add(1), device="webgpu", warmup=warmup)
    session.run(None, FEED)
    gpu.fail("hang", once=True)
    serve(session, lambda served: served >= 20, timeout=0.05)
    assert session.stats().restarts == 1


@posix_only
def test_a_child_forked_after_a_gpu_load_gets_the_right_answer(gpu, isolated):
    code = """
        session = make(add(1))
        session.run(None, FEED)
        if not (pid := os.fork()):
            signal.alarm(60)
            right = session.run(None, FEED)[0][0] == 1 and make(add(2)).run(None, FEED)[0][0] == 2
            sys.exit(not right or session.device != "webgpu")
        assert os.waitpid(pid, 0)[1] == 0 and session.run(None, FEED)[0][0] == 1
        """
    on_gpu(code, isolated)


def test_only_the_session_to_blame_fails_in_a_pool(gpu, make, monkeypatch):
    monkeypatch.setattr(abandoned, "_patience", lambda *_: 0)
    events = []
    with safeort.WorkerPool() as pool:
        guilty = make(add(1), device="webgpu", isolated=pool)
        other = make(add(2), device=["webgpu", "cpu"], isolated=pool, on_event=events.append)
        for _ in range(4):
            other.run(None, FEED)
            gpu.fail("hang", once=True)
            stuck = Background(guilty.run, None, FEED, timeout=1)
            until(lambda: not gpu.armed())
            assert other.run(None, FEED)[0][0] == 2  # which was waiting behind it
            with pytest.raises(DeadlineError):
                stuck.result()
            guilty.run(None, FEED)
        assert other.device == "webgpu" and other.stats().failures == 0
        assert {event.kind for event in events} == {"loaded", "restarted"}


def test_a_device_left_after_crashes_is_skipped_at_the_next_launch(gpu):
    code = """
        gpu.mend()
        session = make(add(1), ["webgpu", "cpu"], retries=5)
        assert session.device == FIRST
        gpu.fail("segv")
        assert session.run(None, FEED)[0][0] == 1 and session.device == "cpu"
        assert session.stats().crashes == (3 if FIRST == "webgpu" else 0)
        assert kinds().count("fell_back") == 1
        """
    on_gpu(code, True, FIRST="webgpu")
    on_gpu(code, True, FIRST="cpu")


def test_auto_takes_a_worker_once_a_process_has_died(gpu):
    code = """
        from support import gpu
        session = safeort.InferenceSession(add(1), device="webgpu", isolated="auto", retries=1)
        assert bool(session.worker_pids) == IN_WORKER
        if FAULT:
            gpu.fail("segv", once=True)
        assert session.run(None, FEED)[0][0] == 1
        """
    script(code, IN_WORKER=False, FAULT=False)
    script(code, IN_WORKER=False, FAULT=True, expect=-11)
    script(code, IN_WORKER=True, FAULT=True)


def test_a_device_that_hangs_in_a_replacements_warmup_is_left(gpu, isolate, monkeypatch):
    monkeypatch.setattr("safeort._engine.admission.loader._LEAST_LIMIT", 1)
    events = []
    settings = {"timeout": 1, "warmup": FEED, "on_event": events.append}
    session = isolate(add(1), device=["webgpu", "cpu"], **settings)
    gpu.fail("hang")

    def served():
        with contextlib.suppress(DeadlineError):
            return session.run(None, FEED)

    with pytest.warns(FallbackWarning, match="load_timeout"):
        until(served, 100)
        until(lambda: events[-1].kind == "loaded")
        session.close()
    hangs = [json.loads(event.error.to_json()) for event in events if event.kind == "hung"]
    assert [(hang["phase"], bool(hang["native_stack"])) for hang in hangs] == [
        ("run", True),
        ("load", True),
    ]
