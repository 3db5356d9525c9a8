import compileall
import importlib.util
import os
import tempfile

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy's own threads only slow each script's start
_cache = tempfile.TemporaryDirectory(prefix="safeort-tests-")
os.environ["SAFEORT_CACHE_DIR"] = _cache.name
_models = tempfile.TemporaryDirectory(prefix="safeort-test-models-")
os.environ["SAFEORT_TEST_MODELS"] = _models.name

import safeort  # noqa: E402
from safeort._devices import crash_memory, findings, health  # noqa: E402

from support.gpu import gpu  # noqa: E402, F401

# Hundreds of processes import it, and with PYTHONDONTWRITEBYTECODE each would compile it anew.
compileall.compile_dir(safeort.__path__[0], quiet=2)

DEVICES = {"onnxruntime": "cpu", "openvino": "openvino:CPU"}
# Such as "webgpu" or "cuda:0": run the tests that take a device on that one, and no other tests.
if CHOSEN := os.environ.get("SAFEORT_TEST_DEVICE"):
    DEVICES = {CHOSEN: CHOSEN}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")
        if CHOSEN:  # no accelerator has every operator
            item.add_marker(pytest.mark.filterwarnings("ignore:.*takes none of this model's nodes"))
    if CHOSEN:
        items[:] = [item for item in items if "device" in item.fixturenames]


def pytest_unconfigure():
    _cache.cleanup()
    _models.cleanup()


@pytest.fixture(autouse=True)
def _nothing_is_held_against_the_next_test():
    yield
    crash_memory.clear()
    findings.clear()
    health._devices.clear()


@pytest.fixture(params=DEVICES)
def device(request):
    if not CHOSEN and importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} has no wheel here")
    return DEVICES[request.param]


@pytest.fixture(params=["inprocess", "isolated"])
def isolated(request):
    return request.param == "isolated"


@pytest.fixture
def mode(device, isolated):
    """Session keywords: each runtime, in each mode."""
    return {"device": device, "isolated": isolated}


@pytest.fixture
def make():
    """Makes sessions, and closes them after the test."""
    made = []

    def make(*arguments, **keywords):
        made.append(safeort.InferenceSession(*arguments, **keywords))
        return made[-1]

    yield make
    for session in made:
        session.close(timeout=0)


@pytest.fixture
def load(make, mode):
    return lambda *arguments, **keywords: make(*arguments, **mode | keywords)


@pytest.fixture
def isolate(make):
    return lambda *arguments, **keywords: make(*arguments, isolated=True, **keywords)
