"""Finding and choosing a real plugin provider."""

import json
import os

import pytest

import safeort
from safeort import DeviceUnavailableError, FallbackWarning
from safeort._devices import probe
from safeort._model.recipe import Target
from safeort._model.settings import Settings

from support import Background, script
from support.models import FEED, add, model

WEBGPU, CPU = "WebGpuExecutionProvider", "CPUExecutionProvider"
CPU_ONLY = model("g (float[N] x) => (float[N] y) {y = ai.onnx.ml.Binarizer(x)}")


def test_a_plugin_wheel_needs_only_its_name(gpu, make, isolated):
    session = make(add(1), device="WebGPU", isolated=isolated)
    assert (session.device, session.get_providers()) == ("webgpu", [WEBGPU, CPU])
    assert session.run(None, FEED)[0].tolist() == [1, 2, 3, 4]


def test_an_index_is_honoured(gpu, isolate):
    assert isolate(add(1), device="webgpu:0").device == "webgpu"
    with pytest.raises(DeviceUnavailableError, match="offers no usable device 7"):
        isolate(add(1), device="webgpu:7")


@pytest.mark.parametrize("options", [{}, {"device_id": 0}])
def test_providers_after_a_plugin_are_kept(gpu, isolate, options):
    listed = [(WEBGPU, options | {"preferredLayout": "NCHW"}), "AzureExecutionProvider", CPU]
    session = isolate(add(1), providers=listed)
    assert session.get_providers() == [WEBGPU, "AzureExecutionProvider", CPU]
    assert session.get_provider_options()[WEBGPU]["preferredLayout"] == "NCHW"


def test_a_plugin_registered_with_raw_onnxruntime(gpu, tmp_path):
    script(
        """
        import onnxruntime, onnxruntime_ep_webgpu, shutil
        library = shutil.copy(onnxruntime_ep_webgpu.get_library_path(), FOLDER)
        onnxruntime.register_execution_provider_library("theirs", library)
        for isolated in (False, True):
            with safeort.InferenceSession(add(1), device="webgpu", isolated=isolated) as session:
                assert session.run(None, FEED)[0][0] == 1
                maps = open(f"/proc/{(*session.worker_pids, 'self')[0]}/maps").read()
                assert library in maps and onnxruntime_ep_webgpu.get_library_path() not in maps
        """,
        FOLDER=str(tmp_path),
    )


def test_a_registered_plugin_is_listed_and_kept_while_in_use(gpu):
    script("""
        import onnxruntime_ep_webgpu as plugin
        safeort.register_execution_provider_library("mine", plugin.get_library_path())
        assert plugin.get_ep_name() in safeort.get_available_providers()
        with safeort.SessionOptions() as options:
            offered = [d for d in safeort.get_ep_devices() if d.ep_name == plugin.get_ep_name()]
            options.add_provider_for_devices(offered, {})
            with safeort.InferenceSession(add(1), options, isolated=True) as session:
                assert (session.device, session.run(None, FEED)[0][0]) == ("webgpu", 1)
                with pytest.raises(safeort.EnvironmentConflictError, match="in use"):
                    safeort.unregister_execution_provider_library("mine")
        safeort.unregister_execution_provider_library("mine")
        """)


@pytest.mark.parametrize("devices", [["webgpu", "cpu"], "webgpu"])
def test_a_provider_that_takes_no_node_is_not_said_to_serve(gpu, make, isolated, devices):
    with pytest.warns(FallbackWarning, match="takes none of this model's nodes"):
        assert make(CPU_ONLY, device=devices, isolated=isolated).device == "cpu"


def test_threads_with_a_session_each_take_turns(gpu):
    """Raw onnxruntime segfaults here."""
    script("""
        def work(k):
            for _ in range(6):
                with safeort.InferenceSession(add(k), device="webgpu") as session:
                    assert all(session.run(None, FEED)[0][0] == k for _ in range(20))
        for call in [Background(work, k) for k in range(3)]:
            call.result()
        """)


def test_an_unknown_name_is_refused_and_an_absent_provider_is_skipped(make):
    with pytest.raises(ValueError, match="webgpu"):
        safeort.InferenceSession(add(1), device="webgup")
    with pytest.warns(FallbackWarning, match="has no MIGraphXExecutionProvider"):
        assert make(add(1), device=["MIGraphX:1", "cpu"]).device == "cpu"


def webgpu_report(**keywords):
    return {device.name: device for device in safeort.devices(**keywords)}["webgpu"]


@pytest.mark.slow
def test_devices_names_the_adapter_and_what_is_wrong_with_it(gpu, monkeypatch):
    report = webgpu_report()
    assert (report.usable, report.status, report.error) == (True, "usable", None)
    assert "llvmpipe" in report.label and report.driver[0].isdigit()
    gpu.fail("segv")
    assert webgpu_report().usable
    crashed = webgpu_report(refresh=True)
    assert (crashed.status, crashed.label) == ("crashed", report.label)
    assert isinstance(crashed.error, safeort.WorkerCrashedError)
    assert json.loads(crashed.error.to_json())["reason"] == "SIGSEGV"
    monkeypatch.setenv("VK_DRIVER_FILES", "/no/such/driver.json")
    assert webgpu_report().status == "absent"


def test_a_gpu_that_was_full_is_used_once_it_has_room(gpu, isolate):
    gpu.fail("memory")
    with pytest.warns(FallbackWarning):
        assert isolate(add(1), device=["webgpu", "cpu"]).device == "cpu"
    gpu.mend()
    assert isolate(add(1), device=["webgpu", "cpu"]).device == "webgpu"


def test_a_probe_is_given_the_providers_options(gpu):
    verdict = probe.judge(
        Target("webgpu", "onnxruntime", ((WEBGPU, {"preferredLayout": "sideways"}),)),
        Settings(),
        None,
    )
    assert verdict.status == "failed" and "sideways" in verdict.reason


def test_a_probe_has_the_variables_of_the_pool_that_will_load(gpu, make, monkeypatch):
    driver = os.environ["VK_DRIVER_FILES"]
    monkeypatch.setenv("VK_DRIVER_FILES", "/no/such/driver.json")
    with pytest.raises(DeviceUnavailableError):
        make(add(1), device="webgpu", isolated=True)
    with safeort.WorkerPool(variables={"VK_DRIVER_FILES": driver}) as pool:
        assert make(add(1), device="webgpu", isolated=pool).run(None, FEED)[0][0] == 1


def test_parallel_loads_crash_one_probe(gpu):
    def load():
        with pytest.raises(DeviceUnavailableError, match="SIGSEGV"):
            safeort.InferenceSession(add(1), device="webgpu")

    gpu.fail("segv")
    for call in [Background(load) for _ in range(4)]:
        call.result()
    assert len(gpu.struck()) == 1


def test_a_first_load_on_an_npu_is_tried_in_a_worker(gpu):
    """WebGPU plays the NPU: it passes its probe, and then crashes with the model."""
    script("""
        from safeort._model import providers
        from support import gpu
        safeort.InferenceSession(add(2), device="webgpu", isolated=True).close()
        providers.TRAITS["webgpu"] = providers.TRAITS["webgpu"]._replace(npu=True)
        gpu.fail("free")
        for _ in range(2):
            with pytest.warns(safeort.FallbackWarning, match="with this model, .*SIGSEGV"):
                session = safeort.InferenceSession(add(1), device=["webgpu", "cpu"])
            assert session.device == "cpu" and len(gpu.struck()) == 1
        gpu.mend()
        assert safeort.InferenceSession(add(2), device="webgpu").run(None, FEED)[0][0] == 2
        """)
