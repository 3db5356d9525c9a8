import contextlib
import importlib.metadata
import sys
import time
import types
from pathlib import Path

import onnxruntime
import pytest

import safeort
from safeort import DeviceUnavailableError, FallbackWarning, WorkerCrashedError
from safeort._devices import names
from safeort._engine import policy
from safeort._model.settings import Environment
from safeort._runtimes import failures
from safeort._runtimes.onnxruntime import process_state, providers
from safeort.testing import broken_device, crash_next_run, lose_device

from support import WINDOWS, Background, script
from support.models import FEED, add, model

ABSENT = "cuda:99"


def test_the_first_device_that_loads_is_taken(make, isolated):
    events = []
    with pytest.warns(FallbackWarning) as warned, broken_device("OpenVINO:cpu"):
        devices = [ABSENT.upper(), "openvino:CPU", "cpu"]
        session = make(add(1), device=devices, isolated=isolated, on_event=events.append)
    assert [w.filename for w in warned] == [str(Path(__file__).parents[1] / "conftest.py")] * 2
    assert ABSENT in str(warned[0].message) and "marked it as broken" in str(warned[1].message)
    assert [(e.kind, e.device) for e in events] == [("fell_back", "cpu")] * 2 + [("loaded", "cpu")]
    assert session.run(None, FEED)[0][0] == 1


def test_nothing_outside_the_list_is_used(make):
    every_reason = rf"(?s){ABSENT}: .*openvino:CPU: .*broken"
    with broken_device("openvino:CPU"), pytest.raises(DeviceUnavailableError, match=every_reason):
        make(add(1), device=[ABSENT, "openvino:CPU"])


def test_a_model_that_one_device_refuses_goes_to_the_next(make):
    sequences = model("g (float[N] x) => (seq(float[N]) y) {y = SequenceConstruct(x, x)}")
    with pytest.warns(FallbackWarning, match="Sequence"):
        assert make(sequences, device=["openvino:CPU", "cpu"]).device == "cpu"


def test_an_absent_provider_is_a_warning_and_never_text_on_stdout(make, isolated, capfd):
    """Hazard 11."""
    for name, words in (("TensorrtExecutionProvider", "has no"), ("CPUExecutionProvidr", "mean")):
        with pytest.warns(FallbackWarning, match=words):
            session = make(add(1), providers=[(name, {"device_id": 0})], isolated=isolated)
        assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(DeviceUnavailableError):
        make(add(1), providers=["TensorrtExecutionProvider"], enable_fallback=0, isolated=isolated)
    assert capfd.readouterr().out == ""


def test_a_provider_that_silently_falls_back_is_noticed(make, probes, cache, monkeypatch):
    """Hazard 11: onnxruntime drops a provider that it lists but can't start."""
    listed = [*onnxruntime.get_available_providers(), "TensorrtExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    create = onnxruntime.InferenceSession._create_inference_session
    monkeypatch.setattr(
        onnxruntime.InferenceSession,
        "_create_inference_session",
        lambda self, *_: create(self, None, None),
    )
    with pytest.warns(FallbackWarning, match="could not start Tensorrt"):
        assert make(add(1), providers=["TensorrtExecutionProvider"]).device == "cpu"


def test_the_cpus_need_no_probe(load, probes, cache):
    load(add(1))
    assert not probes and not cache.exists()


def crash(session):
    crash_next_run(session)
    with pytest.raises(WorkerCrashedError):
        session.run(None, FEED)


def test_three_crashes_move_a_session_down_its_list_but_never_off_it(isolate):
    events = []
    session = isolate(add(1), device=["cpu", "openvino:CPU"], on_event=events.append)
    crash(session)
    crash(session)
    assert session.device == "cpu"
    with pytest.warns(FallbackWarning, match="cpu can't be used"):
        crash(session)
        assert session.device == "openvino:CPU"
    assert [event.device for event in events if event.kind == "fell_back"] == ["openvino:CPU"]
    for _ in range(3):
        crash(session)
    assert (session.run(None, FEED)[0][0], session.device) == (1, "openvino:CPU")
    assert session.generation == 1


def test_old_crashes_are_forgiven(isolate, monkeypatch):
    monkeypatch.setattr(policy, "FORGIVEN_AFTER", 0.001)
    session = isolate(add(1), device=["cpu", "openvino:CPU"])
    for _ in range(4):
        crash(session)
    assert session.device == "cpu"


def test_a_shaky_device_is_kept_when_no_other_works(isolate):
    session = isolate(add(1), device=["cpu", ABSENT])
    for _ in range(3):
        crash(session)
    assert (session.run(None, FEED)[0][0], session.device) == (1, "cpu")


@pytest.mark.parametrize(
    ("error", "lost"),
    [
        (RuntimeError("Exception(3) tid(4) 887A0005 Das GPU-Gerät wurde angehalten"), True),
        (UnicodeDecodeError("utf-8", "887a0007 GPU デバイス".encode("cp932"), 13, 14, "bad"), True),
        (RuntimeError("CUDA failure 719: unspecified launch failure"), True),
        (RuntimeError("CUDA failure 710: device-side assert triggered"), True),
        (RuntimeError("CUDA error cudaErrorIllegalAddress:an illegal memory access"), True),
        (RuntimeError("CUDA error cudaErrorMemoryAllocation:out of memory"), False),
        (RuntimeError("CUDA failure 2: out of memory"), False),
        (RuntimeError("80070057 The device was removed"), False),
    ],
)
def test_a_lost_device_is_known_by_its_code(error, lost):
    assert (failures.run_failure(error, "dml:0")._fault == "lost") == lost


def test_a_lost_device_moves_the_call_to_the_next_one(make, isolated):
    session = make(add(1), device=["cpu", "openvino:CPU"], isolated=isolated)
    pids = session.worker_pids
    lose_device(session)
    with pytest.warns(FallbackWarning, match="was lost"):
        assert session.run(None, FEED)[0][0] == 1
    assert session.device == "openvino:CPU" and not set(pids) & set(session.worker_pids)


def test_directml_gets_its_options_and_one_lock_for_everything(make, probes, cache, monkeypatch):
    """The CPU stands in for the adapter."""
    loads, inside, overlaps = [], [], []

    def alone():
        overlaps.extend(inside)
        inside.append(1)
        time.sleep(0.001)
        inside.pop()

    class Session(onnxruntime.InferenceSession):
        def __init__(self, source, options, chosen, **keywords):
            alone()
            loads.append((chosen, options.enable_mem_pattern, int(options.execution_mode)))
            super().__init__(source, options, **keywords)
            self.native, self._sess = self._sess, None

        def get_providers(self):
            return [providers.DIRECTML]

        def run(self, *arguments):
            alone()
            return self.native.run(*arguments)

        def __del__(self):
            alone()

    monkeypatch.setattr(names, "wrong_system", lambda name: None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [providers.DIRECTML])
    monkeypatch.setattr(
        onnxruntime.capi.onnxruntime_inference_collection, "InferenceSession", Session
    )

    def work():
        for _ in range(5):
            with safeort.SessionOptions() as options:
                options.execution_mode = safeort.ExecutionMode.ORT_PARALLEL
                with make(add(1), options, device="DML:1") as session:
                    assert session.device == "dml:1"
                    assert all(session.run(None, FEED)[0][0] == 1 for _ in range(5))

    for call in [Background(work) for _ in range(4)]:
        call.result()
    assert loads == [([(providers.DIRECTML, {"device_id": "1"})], False, 0)] * 20 and not overlaps


@pytest.mark.skipif(not WINDOWS, reason="needs Windows")
def test_real_directml_either_works_or_says_why(make, isolated):
    (report,) = [device for device in safeort.devices() if device.name == "dml:0"]
    if report.usable:
        assert make(add(1), device="dml", isolated=isolated).run(None, FEED)[0][0] == 1
        return
    with pytest.raises(DeviceUnavailableError) as caught:
        make(add(1), device="dml", isolated=isolated)
    assert report.reason[:30] in str(caught.value)
    with pytest.warns(FallbackWarning, match="dml"):
        assert make(add(1), device=["dml", "cpu"], isolated=isolated).run(None, FEED)[0][0] == 1


def test_windows_ml(make, isolated):
    if not list(importlib.metadata.distributions(name="onnxruntime-windowsml")):
        pytest.skip("needs onnxruntime-windowsml")
    session = make(add(1), device="winml", isolated=isolated)
    assert (session.device, session.run(None, FEED)[0][0]) == ("winml", 1)


@pytest.mark.parametrize("allowed", [False, True])
def test_the_windows_ml_catalogue_is_never_made_to_download(monkeypatch, allowed):
    readied, registered = [], []

    def entry(name, state):
        def ensure_ready():
            readied.append(name)
            if name == "stuck":
                raise OSError("it can't be made ready")
            state.name = "Ready"

        state = types.SimpleNamespace(name=state)
        return types.SimpleNamespace(
            name=name, ready_state=state, library_path=__file__, ensure_ready=ensure_ready
        )

    def register(name, path):
        if name == "damaged":
            raise DeviceUnavailableError("it is no library")
        registered.append(name)

    states = {"damaged": "Ready", "stuck": "NotReady", "ready": "Ready"}
    states |= {"installed": "NotReady", "remote": "NotPresent"}
    found = types.SimpleNamespace(find_all_providers=lambda: [entry(*e) for e in states.items()])
    module = types.SimpleNamespace(EpCatalog=lambda: contextlib.nullcontext(found))
    monkeypatch.setitem(sys.modules, "windowsml", module)
    monkeypatch.setattr(process_state, "register", register)
    problems = providers._register_catalogue(ensure_ready=allowed)
    assert registered == ["ready"] + ["installed"] * allowed
    assert readied == ["stuck", "installed"] * allowed and len(problems) == 1 + allowed


def test_providers_can_be_chosen_by_device(make, isolated):
    cpu = [d for d in safeort.get_ep_devices() if d.ep_name == "CPUExecutionProvider"]
    with safeort.SessionOptions() as options:
        options.add_provider_for_devices(cpu, {})
        assert options.has_providers()
        session = make(add(1), options, isolated=isolated)
    assert (session.device, session.run(None, FEED)[0][0]) == ("cpu", 1)


def test_a_library_that_is_no_plugin_is_refused():
    with pytest.raises(DeviceUnavailableError, match="can't be registered"):
        safeort.register_execution_provider_library("nonsense", __file__)
    assert Environment.settings.plugins == ()


def test_a_plugin_in_use_cannot_be_unregistered(make, monkeypatch):
    """Hazard 13. No plugin offers a device on every machine, so this one claims the CPU's."""
    session = make(add(1))
    monkeypatch.setattr(
        Environment, "settings", Environment.settings._replace(plugins=(("p", ""),))
    )
    monkeypatch.setattr(Environment, "providers_of", {"p": ["CPUExecutionProvider"]})
    with safeort.Environment() as env:
        with pytest.raises(safeort.OwnershipError, match="in use"):
            env.unregister_execution_provider_library("p")
        session.close()
        env.unregister_execution_provider_library("p")
    assert Environment.settings.plugins == ()


def test_the_openvino_plugin_wheel():
    pytest.importorskip("onnxruntime_ep_openvino")
    script("""
        import warnings, onnxruntime_ep_openvino as plugin
        for _ in range(2):
            safeort.register_execution_provider_library("ov", plugin.get_library_path())
            offered = any(d.ep_name == plugin.get_ep_name() for d in safeort.get_ep_devices())
            with warnings.catch_warnings(record=True) as warned:
                session = safeort.InferenceSession(add(1), device=["openvino-ep:CPU", "cpu"])
            assert session.run(None, FEED)[0][0] == 1
            assert offered or "offers no CPU device" in str(warned[0].message)
            session.close()
            safeort.unregister_execution_provider_library("ov")
        """)


def test_openvinos_compiled_model_cache(make, isolated, tmp_path):
    with safeort.SessionOptions() as options:
        options.add_session_config_entry("openvino.CACHE_DIR", str(tmp_path))
        for k in (1, 2, 1):
            session = make(add(k), options, device="openvino:CPU", isolated=isolated)
            assert session.run(None, FEED)[0][0] == k
    assert len(list(tmp_path.glob("*/*.blob"))) == 2
