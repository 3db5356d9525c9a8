"""What release 7833b2b stored must always open. That release wrote every file in the folder below,
so never write them again. Some name private paths, which must therefore go on resolving."""

import json
import pickle
import time

import numpy as np
import psutil
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import safeort

from support import TESTS
from support.models import WEIGHTED_FEED, X, add

SAMPLES = TESTS / "data/7833b2b"


def unpickle(name):
    return pickle.loads((SAMPLES / f"{name}.bin").read_bytes())


def as_if_new(sample):
    """A record of the cache folder, which would otherwise have expired long ago."""
    return json.loads(sample.read_text()) | {"time": time.time()}


def check_options(options):
    assert (options.intra_op_num_threads, options.logid) == (1, "stored")
    assert options.graph_optimization_level == safeort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert options.execution_order == safeort.ExecutionOrder.PRIORITY_BASED
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_a_session_from_a_pool():
    """y = x + k + b. Its options set k to 7, and its warm-up feed has a bfloat16 for b."""
    two = safeort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.array([0x4000], np.uint16), 16)
    with unpickle("session-in-pool") as session:
        safeort.testing.crash_next_run(session)  # which it was made to retry
        assert session.run(None, {"x": X, "b": two})[0].tolist() == [9, 10, 11, 12]
        assert (session.name, session.device, session.labels) == ("pooled", "cpu", ["cat"])
        assert session.get_inputs()[0].shape == [4]
        check_options(session.get_session_options())
        assert psutil.Process(session.worker_pids[0]).environ()["STORED"] == "yes"


def test_a_session_that_made_no_copy_of_files_which_have_gone():
    with unpickle("session-in-place") as session:
        assert session.run(None, WEIGHTED_FEED)[0].tolist() == [5, 6, 7, 8]
        assert (session.name, session.worker_pids) == ("in place", ())
        assert session.get_providers() == ["CPUExecutionProvider"]


def test_options(make):
    options, run_options = unpickle("options")
    check_options(options)
    assert (run_options.logid, run_options.log_severity_level) == ("frame", 3)
    assert run_options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    assert make(add(1), options).run(None, {"x": X}, run_options)[0][0] == 7


def test_errors():
    invalid, crash, hang = unpickle("errors")
    assert isinstance(invalid, safeort.InvalidInputError) and isinstance(invalid, InvalidArgument)
    assert "got float64" in str(invalid)

    assert isinstance(crash, safeort.WorkerCrashedError) and "'vad'" in str(crash)
    assert (crash.reason, crash.exit_code, crash.phase) == ("SIGSEGV", -11, "run")
    assert (crash.device, crash.module, crash.minidump) == ("cpu", "libffi.so.8", None)
    assert "Segmentation fault" in crash.stderr and crash.native_stack

    assert isinstance(hang, safeort.DeadlineError) and "nanosleep" in hang.native_stack[0]
    for error, reason in ((crash, "SIGSEGV"), (hang, "deadline")):
        report = json.loads(error.to_json())
        assert (report["reason"], report["session"]) == (reason, "vad")
        assert report["inputs"] == {"x": {"type": "float32", "shape": [4]}}


def test_events_and_descriptions():
    event, stats, report, argument, metadata = unpickle("reports")
    assert event == safeort.Event("crashed", 1, "cpu", event.error)
    assert (event.name, event.error.reason) == ("vad", "SIGSEGV")
    assert isinstance(stats, safeort.Stats)
    assert (stats.runs, stats.failures, stats.crashes, stats.restarts) == (6, 3, 1, 2)
    assert isinstance(report, safeort.DeviceReport) and "llvmpipe" in report.label
    assert (report.name, report.usable, report.status) == ("webgpu", False, "crashed")
    assert report.error.module == "libflaky_vulkan.so" and "crashed" in repr(report)
    assert isinstance(argument, safeort.NodeArg)
    assert (argument.name, argument.type, argument.shape) == ("x", "tensor(float)", ["N"])
    assert isinstance(metadata, safeort.ModelMetadata) and metadata.graph_name == "g"


def test_values_that_were_made_after_install():
    value, metadata = unpickle("installed")
    assert isinstance(value, safeort.OrtValue) and value.numpy().tolist() == [0, 1, 2, 3]
    assert isinstance(metadata, safeort.ModelMetadata) and metadata.graph_name == "g"


def test_the_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFEORT_CACHE_DIR", str(tmp_path))
    # A verdict's file is named after the machine, so the sample takes the place of real ones.
    safeort.devices()
    (verdict,) = map(as_if_new, SAMPLES.glob("verdict-*"))
    for file in tmp_path.glob("verdict-*"):
        here = json.loads(file.read_text())["surroundings"]
        file.write_text(json.dumps(verdict | {"surroundings": here}))
    for kind in ("left", "died", "running"):  # each is about a model of that name
        (sample,) = SAMPLES.glob(f"{kind}-*")
        (tmp_path / sample.name).write_text(json.dumps(as_if_new(sample)))

    report = safeort.doctor()
    remembered = {each["model"]: (each["device"], each["effect"]) for each in report["remembered"]}
    assert remembered == {
        "left": ("webgpu", "skipped"),
        "died": ("cpu", "isolated"),
        "running": ("cpu", "isolated"),
    }
    cpu = next(device for device in report["devices"] if device["name"] == "cpu")
    for field in ("status", "reason", "label", "driver", "module", "native_stack"):
        assert cpu[field] == verdict[field]
