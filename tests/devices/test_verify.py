"""`verify`: a wrong device is left, and an honest one never is."""

import pickle
import threading
import time

import numpy as np
import pytest

import safeort
from safeort import DeviceUnavailableError, FallbackWarning, testing
from safeort._devices import findings, names
from safeort._engine.admission import reference, verification
from safeort._model.recipe import Plan

from support import Background, children, kill, script, start_run, until, wrong_models
from support.models import FEED, X, add, model, save_stateful
from support.wrong_models import noise

FAKE = ["cuda", "cpu"]
BOTH = ["webgpu", "cpu"]
OPENVINO = ["openvino:CPU", "cpu"]
pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def liar():
    with testing.fake_device("cuda", wrong=True):
        yield


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(verification, "SPOT_EVERY", 0.05)


def statuses(session):
    return [report.status for report in session.devices()]


def test_a_wrong_device_is_refused_on_the_warmup(liar, make, isolated):
    events = []
    with pytest.warns(FallbackWarning, match=r"output 'y' differs from the CPU's by .* \d"):
        session = make(
            add(1), device=FAKE, isolated=isolated, verify=True, warmup=FEED, on_event=events.append
        )
    assert [event.kind for event in events] == ["fell_back", "loaded"]
    assert "'y'" in str(events[0].error)
    wrong, cpu = session.devices()
    assert (wrong.name, wrong.status, wrong.usable, cpu.status) == (
        "cuda:0",
        "wrong",
        False,
        "usable",
    )
    assert wrong.difference > 1 and "gives wrong results" in wrong.reason


def test_no_caller_gets_a_result_before_the_device_has_passed(liar, make, isolated):
    session = make(add(1), device=FAKE, isolated=isolated, verify=True, timeout=5)
    assert session.device == "cuda:0"
    with pytest.warns(FallbackWarning):
        runs = [Background(session.run, None, FEED) for _ in range(4)]
        assert [run.result()[0].tolist() for run in runs] == [(X + 1).tolist()] * 4
        until(lambda: session.device == "cpu")


@pytest.mark.parametrize("only", [True, False])
def test_with_nowhere_to_go_a_wrong_device_is_an_error(liar, make, only):
    session = make(add(1), device=FAKE[: 2 - only], verify=True)
    if not only:
        session.disable_fallback()
    for _ in range(2):
        with pytest.raises(DeviceUnavailableError, match="output 'y'"):
            session.run(None, FEED)


def test_a_binding_that_updates_in_place_is_applied_once(liar, make, isolated):
    session = make(add(1), device=FAKE, isolated=isolated, verify=True)
    value, binding = safeort.OrtValue.ortvalue_from_numpy(X.copy()), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    with pytest.warns(FallbackWarning):
        session.run_with_iobinding(binding)
    assert value.numpy().tolist() == (X + 1).tolist()


def test_openvinos_requests_are_checked(tmp_path):
    (tmp_path / "m.onnx").write_bytes(add(1))
    with testing.fake_device("openvino:GPU", wrong=True):
        from safeort.openvino import Core

        core = Core(verify=True)
        auto = core.compile_model(core.read_model(tmp_path / "m.onnx"), "AUTO:GPU,CPU")
        with auto, pytest.warns(FallbackWarning, match="openvino:GPU"):
            assert auto.create_infer_request().infer([X])[0].tolist() == (X + 1).tolist()
        alone = core.compile_model(tmp_path / "m.onnx", "GPU")
        with alone, pytest.raises(DeviceUnavailableError, match="output 'y'"):
            alone([X])


def test_a_tolerance_or_a_function_decides(liar, make):
    asked = []
    assert make(add(1), device=FAKE, warmup=FEED, verify=100).device == "cuda:0"
    session = make(add(1), device=FAKE, warmup=FEED, verify=lambda *both: not asked.append(both))
    ((got, want),) = asked
    assert session.device == "cuda:0" and want[0].tolist() == (X + 1).tolist() != got[0].tolist()
    with testing.fake_device("cuda"), pytest.warns(FallbackWarning, match="verify function"):
        assert make(add(1), device=FAKE, warmup=FEED, verify=lambda *_: False).device == "cpu"


def test_the_keywords_go_through_swaps_and_pickles(liar, make):
    session = make(add(1), verify=True)
    with pytest.warns(FallbackWarning):
        session.swap(add(2), device=FAKE, warmup=FEED)
    with make(add(3), device=FAKE, verify=True) as fresh:
        copy = pickle.loads(pickle.dumps(fresh))
    with copy, pytest.warns(FallbackWarning):
        assert (session.device, copy.run(None, FEED)[0][0]) == ("cpu", 3)


@pytest.mark.parametrize(
    ("keywords", "error", "remedy"),
    [
        ({"verify": -0.1}, ValueError, "0 or more"),
        ({"verify": float("nan")}, ValueError, "0 or more"),
        ({"verify": 1}, TypeError, "Write True"),
        ({"verify": "yes"}, TypeError, "True, False"),
        ({"choose": "fastets"}, ValueError, "Did you mean 'fastest'"),
        ({"start_on": "webgpu", "device": FAKE}, ValueError, "'cuda:0', 'cpu'"),
        ({"start_on": ["cpu"]}, TypeError, "one device"),
    ],
)
def test_bad_values_name_the_remedy(keywords, error, remedy):
    with pytest.raises(error, match=remedy):
        safeort.InferenceSession(add(1), **keywords)


@pytest.mark.parametrize("case", wrong_models.ON_OPENVINO)
def test_what_openvino_gets_wrong_is_caught_and_remembered(make, case, cache):
    source, feed = wrong_models.ON_OPENVINO[case]
    session = make(source, device=OPENVINO, verify=True)
    with pytest.warns(FallbackWarning, match="output 'y'"):
        assert (session.run(None, feed)[0] == make(source).run(None, feed)[0]).all()
    with pytest.warns(FallbackWarning, match="when it was last checked"):
        assert statuses(make(source, device=OPENVINO, verify=True)) == ["wrong", "usable"]
    assert make(source, device=OPENVINO).device == "openvino:CPU"
    session.swap(device=OPENVINO)
    assert session.device == "openvino:CPU"


def test_a_finding_is_dropped_when_a_driver_changes(monkeypatch):
    def record():
        return findings.Record("digest", Plan(), [names.OPENVINO_CPU], "verify")

    record().write({"wrong": "why"})
    assert record().read()["wrong"] == "why"
    monkeypatch.setenv("OCL_ICD_VENDORS", "elsewhere")
    assert record().read() == {}


def test_the_cpu_is_asked_again_without_its_optimiser(make):
    source, feed = wrong_models.BAD_FOR_THE_OPTIMISER
    session = make(source, device=OPENVINO, verify=True, warmup=feed)
    assert (session.device, session.run(None, feed)[0].tolist()) == ("openvino:CPU", [0, 0, 4])


def test_the_reference_goes_when_idle_and_a_later_launch_needs_none(make, monkeypatch, cache):
    monkeypatch.setattr(reference, "IDLE", 0.1)
    before, feed = children(), {"x": np.array([0.3125, 77.5], np.float32)}
    assert make(add(1), device=OPENVINO, verify=True, warmup=feed).devices()[0].difference == 0
    until(lambda: children() <= before)
    monkeypatch.setattr(reference.Reference, "run", None)
    assert make(add(1), device=OPENVINO, verify=True, warmup=feed).devices()[0].difference == 0
    (stored,) = (path.read_text() for path in cache.glob("finding-*"))
    assert "77.5" not in stored and "78.5" not in stored


def test_checking_does_not_count_against_the_timeout(make):
    with testing.fake_device("cuda"):
        session = make(add(1), device=FAKE, verify=lambda *_: not time.sleep(0.7))
    assert session.run(None, FEED, timeout=0.5)[0][0] == 1


def test_a_random_output_is_declared_and_the_others_are_checked(make):
    source = model(
        "g (float[N] x) => (float[N] r, float[N] y) {r = RandomNormalLike(x) y = Neg(x)}"
    )
    with pytest.warns(UserWarning, match="'r' is random") as caught:
        session = make(source, device=OPENVINO, verify=True, warmup=FEED)
        session.run(None, {"x": noise(50)})
    assert len(caught) == 1 and statuses(session) == ["usable", "untried"]
    assert "is random" in session.devices()[0].reason
    with testing.fake_device("cuda", wrong=True), pytest.warns(UserWarning) as caught:
        assert make(source, device=FAKE, verify=True, warmup=FEED).device == "cpu"
    assert "output 'y'" in str(caught.pop(FallbackWarning).message)


def test_a_stateful_model_is_checked_only_from_a_fresh_state(make, tmp_path, eager):
    path, devices = save_stateful(tmp_path / "sum.xml"), ["openvino:GPU", "cpu"]
    with testing.fake_device("openvino:GPU"), pytest.warns(UserWarning, match="has a state"):
        session = make(path, device=devices, verify=True)
    assert [session.run(None, FEED)[0][1] for _ in range(200)] == list(range(1, 201))
    assert (session.device, session.devices()[0].difference) == ("openvino:GPU", 0)


@pytest.mark.parametrize("case", wrong_models.ON_WEBGPU)
def test_what_webgpu_gets_wrong_is_caught(gpu, isolate, case):
    source, feed = wrong_models.ON_WEBGPU[case]
    session = isolate(source, device=BOTH, verify=True)
    with pytest.warns(FallbackWarning, match="output 'y'"):
        assert (session.run(None, feed)[0] == isolate(source).run(None, feed)[0]).all()


def test_a_much_larger_request_is_checked_before_it_returns(gpu, make, isolated):
    session, large = make(add(1), device=BOTH, isolated=isolated, verify=True), noise(500_000)
    gpu.fail("large")
    assert (session.run(None, FEED)[0][0], session.device) == (1, "webgpu")
    with pytest.warns(FallbackWarning):
        assert (session.run(None, {"x": large})[0] == large + 1).all()


def test_a_new_infinity_is_checked_before_it_returns(gpu, isolate):
    source, feed = wrong_models.ON_WEBGPU["a length is infinite in float16"]
    session = isolate(source, device=BOTH, verify=True, warmup={"x": feed["x"] / 30})
    assert session.device == "webgpu"
    with pytest.warns(FallbackWarning, match="infinity"):
        assert np.isfinite(session.run(None, feed)[0]).all()


def test_a_gpu_that_goes_blank_is_caught_in_the_background(gpu, make, isolated, eager):
    session, seeds = make(add(1), device=BOTH, isolated=isolated, verify=True), iter(range(10**6))
    session.run(None, {"x": noise(64)})
    gpu.fail("wrong")
    with pytest.warns(FallbackWarning, match="output 'y'"):
        until(
            lambda: (
                session.run(None, {"x": noise(64, seed=next(seeds))}) and session.device == "cpu"
            )
        )
        session.run(None, FEED)
        until(lambda: session._safeort_resource.reporter.warned)


def test_install_protects_a_package_that_gives_no_sample():
    script("""
        import warnings
        from safeort import testing
        warnings.simplefilter("ignore")
        safeort.install(verify=True)
        import onnxruntime
        with testing.fake_device("cuda", wrong=True):
            session = onnxruntime.InferenceSession(add(1), providers=["CUDAExecutionProvider"])
            assert session.run(None, FEED)[0][0] == 1 and session.device == "cpu"
        """)


def test_a_check_goes_on_though_its_caller_gives_up_and_a_close_waits_for_it(make):
    began, release = threading.Event(), threading.Event()
    with testing.fake_device("cuda"):
        session = make(add(1), device=FAKE, verify=lambda *_: began.set() or release.wait(60))
    with safeort.RunOptions() as options:
        first = Background(session.run, None, FEED, options)
        assert began.wait(60)
        second, options.terminate = start_run(session, FEED), True
        with pytest.raises(safeort.InferenceError, match="terminate"):
            first.result()
    closing = Background(session.close)
    until(lambda: session.closed)
    release.set()
    assert second.result()[0][0] == 1
    closing.result()


def test_a_reference_that_is_killed_is_started_again(liar, make):
    session, before = make(add(1), device=FAKE, verify=True), children()
    with pytest.warns(FallbackWarning):
        run = Background(session.run, None, FEED)
        kill(until(lambda: children() - before).pop())
        assert run.result()[0][0] == 1


@pytest.mark.filterwarnings("ignore:.*has a state")
def test_a_state_that_is_reset_by_its_variables_is_fresh(tmp_path):
    with testing.fake_device("openvino:GPU", wrong=True):
        compiled = safeort.openvino.Core(verify=True).compile_model(
            save_stateful(tmp_path / "m.xml"), "GPU"
        )
    with compiled:
        request = compiled.create_infer_request()
        (state,) = request.query_state()
        state.state = safeort.openvino.Tensor(X.copy())
        state.reset()
        with pytest.raises(DeviceUnavailableError):
            request.infer([X])
