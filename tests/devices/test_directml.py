"""Real DirectML, on the driver that fails on demand, which `.ci/directml` sets up under Wine."""

import asyncio
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import safeort
from safeort import FallbackWarning
from safeort.testing import broken_device

from support import until
from support.models import model

pytestmark = pytest.mark.skipif(
    "DIRECTML_FAULT_FILE" not in os.environ, reason="needs the DirectML stack: see .ci/directml"
)

NETWORK = model(
    "g (float[8, 8] x) => (float[8, 8] y) {r = Relu(x) m = MatMul(r, x) y = Sigmoid(m)}"
)
FEED = {"x": np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)}


@pytest.fixture
def fault():
    file = Path(os.environ["DIRECTML_FAULT_FILE"])
    yield file
    file.unlink(missing_ok=True)


def check(results):
    raw = onnxruntime.InferenceSession(NETWORK, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(results[0], raw.run(None, FEED)[0], atol=1e-4)


def test_the_numbers_are_right_on_the_adapter_that_directml_prefers(make, isolated):
    session = make(NETWORK, device="dml", isolated=isolated)
    assert (session.device, session.get_providers()[0]) == ("dml:0", "DmlExecutionProvider")
    check(session.run(None, FEED))


def test_the_adapter_is_named():
    (adapter,) = [d for d in onnxruntime.get_ep_devices() if d.ep_name == "DmlExecutionProvider"]
    with broken_device("openvino:AUTO"):  # which spares three slow probes
        (report,) = [device for device in safeort.devices(timeout=120) if "dml" in device.name]
    assert (report.name, report.status) == ("dml:0", "usable")
    assert report.label == adapter.device.metadata["Description"] and report.driver[0].isdigit()


def test_a_driver_crash_is_survived(isolate, fault):
    session = isolate(NETWORK, device="dml", retries=1)
    fault.write_text("segv once")
    check(session.run(None, FEED))
    assert (session.device, session.stats().crashes) == ("dml:0", 1)


@pytest.mark.timeout(400)
def test_a_hanging_device_is_left(isolate, fault):
    session = isolate(NETWORK, device=["dml", "cpu"], timeout=2, load_timeout=60)
    check(session.run(None, FEED, timeout=60))
    fault.write_text("hang")
    with pytest.warns(FallbackWarning, match="dml"):
        for _ in range(150):
            try:
                check(session.run(None, FEED))
                break
            except safeort.DeadlineError:
                continue
    assert session.device == "cpu"


def test_closing_during_arun_ends_cleanly(make, isolated):
    async def main():
        session = make(NETWORK, device="dml", isolated=isolated)
        runs = [asyncio.ensure_future(session.arun(None, FEED)) for _ in range(40)]
        await runs[0]
        await asyncio.to_thread(session.close, timeout=0)
        return await asyncio.gather(*runs, return_exceptions=True)

    for outcome in asyncio.run(main()):
        if not isinstance(outcome, safeort.ClosedError):
            check(outcome)


@pytest.mark.timeout(400)
def test_a_verified_gpu_takes_over_and_is_left_when_it_goes_wrong(make, isolated, fault):
    settings = {"start_on": "cpu", "verify": True, "warmup": FEED, "isolated": isolated}
    session, random = make(NETWORK, device=["dml", "cpu"], **settings), np.random.default_rng(1)

    def serves_on(device):
        session.run(None, {"x": random.normal(size=(8, 8)).astype(np.float32)})
        return session.device == device

    until(lambda: serves_on("dml:0"), 200)
    assert session.devices()[0].difference < 1e-4
    fault.write_text("wrong")
    with pytest.warns(FallbackWarning, match="output 'y'"):
        until(lambda: serves_on("cpu"), 150)
        until(lambda: session._safeort_resource.reporter.warned)
    check(session.run(None, FEED))


@pytest.mark.timeout(400)
def test_a_slow_gpu_loses_to_the_cpu(make, isolated, fault):
    fault.write_text("slow")
    session = make(NETWORK, device=["dml", "cpu"], isolated=isolated, choose="fastest", warmup=FEED)
    assert [report.status for report in session.devices()] == ["slow", "usable"]
    check(session.run(None, FEED))
