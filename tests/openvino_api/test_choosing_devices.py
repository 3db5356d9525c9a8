"""What OpenVINO is told when there is more than a CPU. The GPUs here compute on the CPU."""

import openvino
import pytest

import safeort
import safeort.openvino as ov
from safeort import testing
from safeort._api.openvino import devices
from safeort._devices import probe
from safeort._devices.verdicts import Verdict
from safeort._model.recipe import Target
from safeort._runtimes.openvino.compiling import Compilation

from support.openvino_models import A, B, pair

MACHINE = {
    "openvino:GPU": Verdict("usable", found="openvino:GPU.1 openvino:GPU.2"),
    "openvino:GPU.0": Verdict("usable"),
    "openvino:GPU.1": Verdict("crashed", "the probe crashed"),
    "openvino:GPU.2": Verdict("usable"),
    "openvino:NPU": Verdict("usable"),
}


@pytest.fixture
def machine(monkeypatch):
    def ask(device, name):
        kinds = openvino.properties.device.Type
        if name == "DEVICE_TYPE":
            return kinds.DISCRETE if device == "GPU.2" else kinds.INTEGRATED
        return ""

    monkeypatch.setattr(probe, "judge", lambda t, *_: MACHINE.get(t.name, Verdict("absent", "no")))
    return devices.Devices(ask, None)


@pytest.mark.parametrize(
    ("name", "config", "given"),
    [
        ("", {}, "AUTO:GPU.2,GPU.0,CPU"),
        ("auto: npu, gpu", {}, "AUTO:NPU,GPU.0,GPU.2"),
        ("AUTO:-GPU.2", {}, "AUTO:GPU.0,CPU"),
        ("AUTO:-GPU", {}, "AUTO:CPU"),
        ("MULTI:GPU.7(2),CPU(4)", {}, "MULTI:CPU(4)"),
        ("HETERO", {"MULTI_DEVICE_PRIORITIES": "GPU.2,CPU"}, "HETERO:GPU.2,CPU"),
        ("GPU", {"DEVICE_ID": 2}, "GPU.2"),
    ],
)
def test_the_list_that_openvino_is_given(machine, name, config, given):
    assert machine.choose(name, config).name == given and not config


def test_a_broken_gpu_among_working_ones(machine):
    assert machine.available() == ["CPU", "GPU.0", "GPU.2", "NPU"]
    for name, config in (("GPU.1", {}), ("GPU", {"DEVICE_ID": "1"}), ("BATCH:GPU.1(4)", {})):
        with pytest.raises(safeort.DeviceUnavailableError, match="the probe crashed"):
            machine.choose(name, config)


@pytest.mark.parametrize("name", ["AUTO", "MULTI", "HETERO"])
def test_a_named_device_that_is_left_out_gives_an_event(machine, name):
    events = []
    with ov.compile_model(pair(), f"{name}:GPU.7,CPU", on_event=events.append):
        (event,) = (event for event in events if event.kind == "fell_back")
    assert event.device == "openvino:CPU" and "leaves out GPU.7: no" in str(event.error)
    assert isinstance(event.error, safeort.DeviceUnavailableError)
    assert not machine.choose(name, {}).left_out  # none was named


def test_auto_leaves_out_the_devices_that_a_model_has_left():
    asked = Compilation("compile_model", "AUTO", ("GPU.2", "GPU.0", "CPU"), None, "")
    assert asked.device(Target("openvino:GPU.0", "openvino")) == "AUTO:GPU.0,CPU"


def test_auto_moves_on_when_its_gpu_is_lost(isolated):
    events = []
    core = ov.Core(isolated=isolated, on_event=events.append)
    with testing.fake_device("openvino:GPU"), core.compile_model(pair()) as compiled:
        assert events[0].device == "openvino:GPU" and core.get_property("GPU", "FULL_DEVICE_NAME")
        request = compiled.create_infer_request()
        testing.lose_device(compiled)
        with pytest.warns(safeort.FallbackWarning):
            assert request.infer([A, B])[0].sum() == 21
        assert "openvino:CPU" in repr(compiled)


@pytest.mark.slow
def test_an_isolated_core_puts_its_questions_to_a_worker(monkeypatch):
    monkeypatch.setattr(devices.Choice, "driverless", False)
    ours, raw, model = ov.Core(isolated=True), openvino.Core(), pair()
    for core in (ours, raw):
        core.set_property("CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    ours._safeort_raw = None
    question = "CPU", "PERFORMANCE_HINT"
    assert ours.get_property(*question) == raw.get_property(*question)
    assert ours.query_model(model, "CPU") == raw.query_model(model, "CPU")
    assert ours.get_versions("CPU")["CPU"].major == raw.get_versions("CPU")["CPU"].major
