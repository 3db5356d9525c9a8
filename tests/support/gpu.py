"""The WebGPU provider on a driver that fails on demand, which `.ci/webgpu` sets up."""

import importlib.util
import os
from pathlib import Path

import pytest

FAULTS = ("segv", "abort", "hang", "lost", "memory", "free")
# With these, a run ends with no error: it is only wrong, or late.
SILENT_FAULTS = ("wrong", "large", "slow", "compile")


def obstacle():
    """Why the stack can't be used here, if it can't."""
    if not {"GPU_FAULT_FILE", "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"} <= os.environ.keys():
        return "needs the WebGPU stack: .ci/webgpu DIR && . DIR/env"
    if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        return "needs the WebGPU provider: pip install onnxruntime-ep-webgpu"
    return None


def fail(how, *, once=False):
    """Make the driver fail, in this process and in those that it starts."""
    assert how in FAULTS + SILENT_FAULTS
    Path(os.environ["GPU_FAULT_FILE"]).write_text(how + " once" * once)


def mend():
    """A process that has lost its device does not get it back."""
    Path(os.environ["GPU_FAULT_FILE"]).unlink(missing_ok=True)


def armed():
    """False once a fault that was to happen once has happened."""
    return os.path.exists(os.environ["GPU_FAULT_FILE"])


def struck():
    """The ids of the processes that have met a fault."""
    return {int(pid) for pid in Path(os.environ["GPU_FAULT_LOG"]).read_text().split()}


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """This module, with a fault file and a cache of the test's own. Its scripts inherit both, and
    get the same functions by `from support import gpu`. Use a script for any in-process fault."""
    if reason := obstacle():
        pytest.skip(reason)
    (tmp_path / "gpu-log").touch()
    monkeypatch.setenv("GPU_FAULT_FILE", str(tmp_path / "gpu-fault"))
    monkeypatch.setenv("GPU_FAULT_LOG", str(tmp_path / "gpu-log"))
    monkeypatch.setenv("SAFEORT_CACHE_DIR", str(tmp_path / "gpu-cache"))
    return importlib.import_module(__name__)
