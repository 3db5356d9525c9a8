"""From a real fault to a report, through the public API."""

import json
import platform
import re
import signal
import sys
from pathlib import Path

import pytest

import safeort
import safeort.testing
from safeort import DeadlineError, WorkerCrashedError

from support import ROOT, SEGFAULT, TESTS, WINDOWS, drivers, script, until
from support.models import DIVIDE, FATAL_DIVISION, FEED, add

linux_x86_only = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)


@linux_x86_only
def test_a_report_still_says_what_the_first_version_said(isolate):
    """The sample is of this very crash, as the first release wrote it, with its paths shortened."""
    old = json.loads((TESTS / "data/crash-report-v1.json").read_text())
    with pytest.raises(WorkerCrashedError) as caught:
        isolate(DIVIDE).run(None, FATAL_DIVISION)
    new = json.loads(caught.value.to_json())
    assert new["exit_code"] == -signal.SIGFPE
    for key in old.keys() - {"stderr", "system"}:
        assert new[key] == old[key], key
    assert old["stderr"].splitlines()[0] in new["stderr"] and "Current thread" in new["stderr"]
    system = new["system"]
    assert old["system"].keys() <= system.keys()
    assert (system["safeort"], system["python"]) == (safeort.__version__, platform.python_version())
    assert system["platform"] == platform.platform()
    assert all(system["packages"][name][0].isdigit() for name in old["system"]["packages"])


def test_the_sentry_example(tmp_path):
    pytest.importorskip("sentry_sdk")
    script(
        """
        import json, runpy
        from sentry_sdk.transport import Transport

        items = []
        class Local(Transport):
            def capture_envelope(self, envelope):
                items.extend(envelope.items)

        example = runpy.run_path(EXAMPLE)
        example["main"](dsn="", transport=Local(), auto_enabling_integrations=False)
        until(lambda: [item for item in items if item.type == "attachment"])
        (event,) = [item.get_event() for item in items if item.type == "event"]
        (report,) = [json.loads(item.get_bytes()) for item in items if item.type == "attachment"]
        assert (event["tags"]["reason"], event["tags"]["device"]) == (REASON, "cpu")
        assert event["fingerprint"] == ["safeort", "crashed", REASON, report["module"]]
        assert (report["version"], report["reason"], report["phase"]) == (1, REASON, "run")
        frames = event["exception"]["values"][0]["stacktrace"]["frames"]
        assert [frame["function"] for frame in frames] == report["native_stack"][::-1]
        assert '"vars"' not in json.dumps(event)

        items.clear()
        crash, refusal = safeort.WorkerCrashedError("why"), safeort.DeviceUnavailableError()
        refusal.__cause__ = crash
        for error in (refusal, crash, None):
            example["report"](safeort.Event("fell_back", 1, "cpu", error))
        (event,) = [item.get_event() for item in items if item.type == "event"]
        assert event["fingerprint"][1] == "crashed"
        """,
        cwd=tmp_path,
        EXAMPLE=str(ROOT / "docs/examples/report_to_sentry.py"),
        REASON=SEGFAULT,
    )


@linux_x86_only
def test_a_report_is_enough_to_file_a_bug(isolate):
    with pytest.raises(WorkerCrashedError) as caught:
        isolate(DIVIDE, name="divider").run(None, FATAL_DIVISION)
    error, summary = caught.value, str(caught.value).splitlines()[0]
    assert "onnxruntime" in error.module and error.native_stack[0].startswith(error.module)
    assert error.module in summary and "divider" in summary
    report = json.loads(error.to_json())
    assert (report["module"], report["native_stack"]) == (error.module, error.native_stack)
    assert report["session"] == "divider" and report["model"] and "driver" in report
    assert report["inputs"].keys() == {"a", "b"} and "int32" in str(report["inputs"]["a"])
    assert "2147483648" not in error.to_json()


def test_the_runtimes_version_is_reported_by_a_host_that_cannot_know_it():
    """As in a frozen application: no wheel metadata, and no runtime in the host."""
    import onnxruntime

    script(
        """
        import json, safeort.testing
        from safeort._base import vendors
        vendors.wheel_versions = dict
        with safeort.InferenceSession(add(1), isolated=True) as session:
            safeort.testing.crash_next_run(session)
            with pytest.raises(safeort.WorkerCrashedError) as caught:
                session.run(None, FEED)
        assert json.loads(caught.value.to_json())["system"]["packages"]["onnxruntime"] == VERSION
        assert "onnxruntime" not in sys.modules
        """,
        VERSION=onnxruntime.__version__,
    )


def test_a_dump_is_written_on_windows_only(make, tmp_path):
    with safeort.WorkerPool(dump_dir=tmp_path / "dumps") as pool:
        session = make(add(1), isolated=pool)
        safeort.testing.crash_next_run(session)
        with pytest.raises(WorkerCrashedError) as caught:
            session.run(None, FEED)
    dump = caught.value.minidump
    assert Path(dump).read_bytes().startswith(b"MDMP") if WINDOWS else dump is None


@pytest.mark.parametrize(("fault", "reason"), [("segv", "SIGSEGV"), ("abort", "SIGABRT")])
def test_a_crash_names_the_gpu_driver(gpu, isolate, fault, reason):
    session = isolate(add(1), device="webgpu")
    gpu.fail(fault, once=True)
    with pytest.raises(WorkerCrashedError, match=f"{reason} in .*vulkan") as caught:
        session.run(None, FEED)
    assert "!flaky_queue_submit+" in str(caught.value.native_stack)


def test_a_hang_names_the_gpu_driver(gpu, isolate):
    events = []
    session = isolate(add(1), device="webgpu", on_event=events.append)
    session.run(None, FEED)
    gpu.fail("hang", once=True)
    with pytest.raises(DeadlineError):
        session.run(None, FEED, timeout=2)
    (hung,) = until(lambda: [event for event in events if event.kind == "hung"])
    assert "!flaky_queue_submit+" in str(hung.error.native_stack)
    assert "ended during run, which took too long" in str(hung.error)
    assert "vulkan" in json.loads(hung.error.to_json())["module"]


@pytest.mark.slow
def test_the_manuals_collector_saves_each_crash_once(gpu, isolate, tmp_path, monkeypatch):
    page, manual = (ROOT / "docs/crashes.md").read_text("utf-8"), {}
    exec(re.search(r"^import json$.*?(?=^with )", page, re.M | re.S)[0], manual)
    monkeypatch.chdir(tmp_path)
    settings = {"device": ["webgpu", "cpu"], "retries": 3, "on_event": manual["on_event"]}

    def saved():
        return len(list(tmp_path.glob("crash-*.json")))

    session = isolate(add(1), **settings)
    gpu.fail("segv")
    with pytest.warns(safeort.FallbackWarning):
        isolate(add(2), warmup=FEED, **settings)
        assert saved() == 1
        session.run(None, FEED)  # the last of its crashes also comes with "fell_back"
        session.close()
        assert saved() == len(gpu.struck()) == 4
        monkeypatch.setenv("SAFEORT_CACHE_DIR", str(tmp_path / "empty"))
        for _ in range(2):  # the probe's crash, and then its verdict
            isolate(add(1), **settings)
        assert saved() == len(gpu.struck()) == 5


def test_an_earlier_bad_request_is_in_neither_the_report_nor_the_message(isolate):
    from onnx import TensorProto, helper

    ports = [helper.make_tensor_value_info(name, TensorProto.INT64, [1]) for name in "xy"]
    graph = helper.make_graph(
        [helper.make_node("Gather", ["x", "x"], ["y"])], "g", ports[:1], ports[1:]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    events, secret = [], "4111111111111111"
    session = isolate(model.SerializeToString(), on_event=events.append)
    with pytest.raises(safeort.SafeOrtError, match=secret):
        session.run(None, {"x": [int(secret)]})
    safeort.testing.crash_next_run(session)
    with pytest.raises(WorkerCrashedError) as caught:
        session.run(None, {"x": [0]})
    error = caught.value
    assert secret in error.stderr.replace("\0", "") and secret not in error.to_json() + str(error)
    assert "server.py" not in str(error) and "server.py" in error.to_json()
    (event,) = until(lambda: [event for event in events if event.kind == "crashed"])
    assert json.loads(event.error.to_json())["id"] == json.loads(error.to_json())["id"]


@pytest.mark.slow
@pytest.mark.parametrize(("device", "frame"), [("GPU", "clGetDeviceIDs"), ("NPU", "libze_loader")])
def test_doctor_names_the_driver(tmp_path, device, frame):
    if reason := drivers.obstacle():
        pytest.skip(reason)
    env = {"LD_LIBRARY_PATH": drivers.build(tmp_path) / device, "FAULT": "segv"}
    script(
        """
        (found,) = [device for device in safeort.doctor()["devices"] if device["name"] == NAME]
        assert found["status"] == "crashed" and FRAME in str(found["native_stack"]), found
        """,
        env=env | {"SAFEORT_CACHE_DIR": tmp_path / "cache"},
        NAME=f"openvino:{device}",
        FRAME=frame,
    )
