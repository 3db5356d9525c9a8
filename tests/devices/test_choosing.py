"""`choose`, `start_on`, coming back to a device, and `session.devices()`."""

import itertools

import pytest

import safeort
from safeort import FallbackWarning, testing
from safeort._engine.admission import standings

from support import children, posix_only, script, until
from support.models import FEED, X, add, model, save_stateful, shaders

FAKE = ["cuda", "cpu"]
BOTH = ["webgpu", "cpu"]
pytestmark = pytest.mark.usefixtures("cache")
falls_back = pytest.mark.filterwarnings("ignore::safeort.FallbackWarning")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(standings, "FIRST_PAUSE", 0.3)


def statuses(session):
    return [report.status for report in session.devices()]


def serve_until(session, device, timeout=60):
    """Every call meanwhile must succeed."""

    def arrived():
        assert session.run(None, FEED)[0].tolist() == (X + 1).tolist()
        return session.device == device

    until(arrived, timeout)


def test_devices_says_why(make):
    with testing.broken_device("cuda"), pytest.warns(FallbackWarning):
        session = make(add(1), device=["cuda", "cpu", "openvino:CPU"])
    broken, serving, spare = session.devices()
    assert statuses(session) == ["crashed", "usable", "untried"]
    assert broken.reason.startswith("cuda:0 is not used, because it crashed: ")
    assert spare.reason == "openvino:CPU has not been tried, because cpu works."
    assert (serving.reason, serving.latency, serving.difference) == ("", None, None)


def test_a_slow_device_loses_and_its_memory_is_freed(make, isolated):
    before = children()
    with testing.fake_device("cuda", delay=0.02):
        session = make(add(1), device=FAKE, isolated=isolated, choose="FASTEST", warmup=FEED)
    slow, fast = session.devices()
    assert (session.device, slow.status, fast.status) == ("cpu", "slow", "usable")
    assert slow.latency > 0.02 > fast.latency and "slower than cpu" in slow.reason
    assert children() - before == set(session.worker_pids)


def test_a_later_device_must_be_a_fifth_faster(make):
    with testing.fake_device("cuda", delay=0.033), testing.fake_device("cuda:1", delay=0.03):
        session = make(add(1), device=["cuda", "cuda:1"], choose="fastest", warmup=FEED)
    assert (session.device, statuses(session)) == ("cuda:0", ["usable", "slow"])


def test_with_no_warmup_the_first_device_serves_while_the_rest_are_timed(make, isolated):
    events = []
    with testing.fake_device("cuda", delay=0.02):
        session = make(
            add(1), device=FAKE, isolated=isolated, choose="fastest", on_event=events.append
        )
        assert session.device == "cuda:0"
        serve_until(session, "cpu")
    until(lambda: [event.kind for event in events] == ["loaded", "moved"])
    assert (session.generation, statuses(session)) == (1, ["slow", "usable"])


def test_a_later_launch_loads_only_the_chosen_device(make):
    steps, devices = [], ["cpu", "openvino:CPU"]
    settings = {"device": devices, "choose": "fastest", "verify": True, "warmup": FEED}
    first = make(add(1), **settings)
    second = make(add(1), **settings, on_progress=lambda *step: steps.append(step))
    assert steps == [("loading", first.device), ("warming", first.device)]
    assert [r.latency for r in second.devices()] == [r.latency for r in first.devices()]


@pytest.mark.parametrize("isolation", ["inprocess", "isolated", "pool"])
def test_start_on_serves_first_and_names_and_bindings_survive_the_move(make, isolation):
    events = []
    with testing.fake_device("cuda"), safeort.WorkerPool() as pool:
        isolated = {"inprocess": False, "isolated": True, "pool": pool}[isolation]
        session = make(
            add(1), device=FAKE, start_on="CPU", isolated=isolated, on_event=events.append
        )
        names, binding = session.output_names, session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        until(lambda: session.run_with_iobinding(binding) or session.device == "cuda:0")
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0][0] == session.run(names, FEED)[0][0] == 1
        until(lambda: len(events) == 2)
        assert [(e.kind, e.device, e.generation) for e in events] == [
            ("loaded", "cpu", 1),
            ("moved", "cuda:0", 1),
        ]


def test_a_wrong_device_never_takes_over(make):
    with testing.fake_device("cuda", wrong=True), pytest.warns(FallbackWarning, match="'y'"):
        session = make(add(1), device=FAKE, start_on="cpu", verify=True, warmup=FEED)
        until(lambda: session._safeort_resource.reporter.warned)
    assert (session.device, statuses(session)) == ("cpu", ["wrong", "usable"])


def test_start_on_stands_in_while_a_better_device_is_loaded_again(isolate):
    events = []
    with testing.fake_device("cuda"):
        session = isolate(add(1), device=FAKE, start_on="cpu", retries=1, on_event=events.append)
        serve_until(session, "cuda:0")
        testing.crash_next_run(session)
        session.run(None, FEED)
        serve_until(session, "cuda:0")
    until(lambda: len(events) == 5)
    assert [e.kind for e in events] == ["loaded", "moved", "crashed", "fell_back", "moved"]


def test_a_swap_drops_a_start_on_that_its_list_lacks(make):
    session = make(add(1), start_on="cpu")
    session.swap(device="openvino:CPU")
    assert session.device == "openvino:CPU"


@falls_back
def test_a_session_comes_back_to_a_lost_device_unless_told_to_stay(make, isolated, impatient):
    with testing.fake_device("cuda"):
        session = make(add(1), device=FAKE, isolated=isolated)
        testing.lose_device(session)
        session.run(None, FEED)
        session.disable_fallback()
        assert (session.device, statuses(session)) == ("cpu", ["failed", "usable"])
        with pytest.raises(AssertionError, match="never came true"):
            serve_until(session, "cuda:0", 1)
        session.enable_fallback()
        serve_until(session, "cuda:0")


@falls_back
def test_a_session_never_comes_back_to_a_device_that_crashed(isolate, impatient):
    with testing.fake_device("cuda"):
        session = isolate(add(1), device=FAKE, retries=5)
        for _ in range(3):
            testing.crash_next_run(session)
            session.run(None, FEED)
        assert statuses(session) == ["crashed", "usable"]
        assert session._safeort_resource.current.model.admission.next_try() is None


def test_a_stateful_model_moves_only_between_sequences(make, tmp_path):
    path, hold = save_stateful(tmp_path / "sum.xml"), [True]

    def on_progress(stage, device):
        until(lambda: device != "openvino:GPU" or not hold)

    with testing.fake_device("openvino:GPU"):
        session = make(
            path, device=["openvino:GPU", "cpu"], start_on="cpu", on_progress=on_progress
        )
        counts = itertools.count(1)
        assert session.run(None, FEED)[0][1] == next(counts)
        hold.clear()
        until(lambda: session._safeort_resource.current.model.promoter._ready)
        for _ in range(50):
            assert (session.run(None, FEED)[0][1], session.device) == (next(counts), "openvino:CPU")
        session.reset_state()
        assert (session.run(None, FEED)[0][1], session.device) == (1, "openvino:GPU")


@posix_only
def test_a_forked_child_chooses_and_verifies_for_itself():
    script("""
        from safeort import testing
        with testing.fake_device("cuda"):
            settings = {"device": ["cuda", "cpu"], "start_on": "cpu", "verify": True}
            session = safeort.InferenceSession(add(1), **settings)
            session.run(None, FEED)
            if not (pid := os.fork()):
                until(lambda: session.run(None, FEED)[0][0] == 1 and session.device == "cuda:0")
                sys.exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        """)


def test_the_operators_that_are_left_to_the_cpu_are_listed(gpu, make, isolated):
    source = model("g (float[N] x) => (float[N] y) {a = Neg(x) y = ai.onnx.ml.Binarizer(a)}")
    reports = make(source, device=BOTH, isolated=isolated).devices()
    assert [report.cpu_operators for report in reports] == [{"Binarizer": 1}, None]


def test_the_cpu_serves_while_shaders_compile_and_a_close_cancels_that(gpu, isolate):
    before = children()
    safeort.InferenceSession(add(1), device="webgpu", isolated=True).close()  # for its probe
    gpu.fail("compile")
    session = isolate(shaders(12), device=BOTH, start_on="cpu")
    until(gpu.struck)
    session.run(None, FEED)
    assert (session.device, statuses(session)) == ("cpu", ["untried", "usable"])
    session.close()
    until(lambda: children() <= before, 3)


def test_a_gpu_that_becomes_slow_is_left_and_then_gets_its_place_back(gpu, isolate, impatient):
    with testing.fake_device("cuda", delay=0.015):
        session = isolate(add(1), device=["webgpu", "cuda"], choose="fastest", warmup=FEED)
        assert session.device == "webgpu"
        gpu.fail("slow")
        serve_until(session, "cuda:0")
        assert statuses(session) == ["slow", "usable"]
        gpu.mend()
        serve_until(session, "webgpu")


def test_a_lost_gpu_is_tried_again_where_it_cannot_harm_the_application(gpu, isolated):
    code = """
        import warnings
        from support import gpu
        from safeort._engine.admission import standings
        warnings.simplefilter("ignore")
        standings.FIRST_PAUSE = 0.5

        def lose():
            gpu.mend()
            session = safeort.InferenceSession(add(1), device=["webgpu", "cpu"], isolated=isolated)
            session.run(None, FEED)
            gpu.fail("lost")
            assert (session.run(None, FEED)[0][0], session.device) == (1, "cpu")
            return session

        session = lose()
        gpu.mend()
        until(lambda: session.run(None, FEED)[0][0] == 1 and session.device == "webgpu")
        session.swap(add(1), warmup=FEED)
        assert session.device == "webgpu"
        gpu.fail("lost")
        assert (session.run(None, FEED)[0][0], session.device) == (1, "cpu")
        gpu.fail("segv")
        until(lambda: session.devices()[0].status == "crashed")
        assert session.run(None, FEED)[0][0] == 1
        """
    script(code, isolated=isolated)


@falls_back
def test_the_cpu_serves_while_a_hung_gpu_is_loaded_again(gpu, isolate):
    session = isolate(add(1), device=BOTH, start_on="cpu", warmup=FEED, timeout=2, load_timeout=600)
    serve_until(session, "webgpu")
    gpu.fail("hang")
    with pytest.raises(safeort.DeadlineError):
        session.run(None, FEED)
    assert (session.run(None, FEED, timeout=60)[0][0], session.device) == (1, "cpu")


def test_a_swap_drops_a_warmup_that_does_not_fit_though_later_devices_are_absent(make):
    with testing.broken_device("cuda"), pytest.warns(FallbackWarning):
        session = make(add(1), device=FAKE, start_on="cpu", warmup=FEED)
        until(lambda: session._safeort_resource.reporter.warned)
        session.swap(add(2, x="other"))
        assert session.run(None, {"other": X})[0][0] == 2
        session.close()
