"""Whether a failure is held against a device, a model, the caller or nobody."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from safeort import DeadlineError, WorkerCrashedError, WorkerPool
from safeort.testing import crash_next_run, fake_device

from support import environment, posix_only, script, source, until
from support.models import FEED, add, shaders

pytestmark = pytest.mark.filterwarnings("ignore::safeort.FallbackWarning")

BOTH = ["webgpu", "cpu"]


@pytest.fixture
def pool():
    with WorkerPool() as pool:
        yield pool
        pool.close(timeout=0)


def test_a_device_lost_under_a_pool_costs_no_model_an_error(gpu, make, pool):
    sessions = {k: make(add(k), device=BOTH, isolated=pool, warmup=FEED) for k in (1, 2, 3)}
    gpu.fail("lost")
    for _ in range(3):
        for k, session in sessions.items():
            assert (session.run(None, FEED)[0][0], session.device) == (k, "cpu")


def test_a_pool_learns_once_that_a_driver_crashes(gpu, make, pool):
    sessions = {k: make(add(k), device=BOTH, isolated=pool, retries=3) for k in (1, 2, 3)}
    for session in sessions.values():
        session.run(None, FEED)
    gpu.fail("segv")
    for k, session in sessions.items():
        assert session.run(None, FEED)[0][0] == k
    assert sum(session.stats().crashes for session in sessions.values()) <= 5


def check_that_only_the_guilty_model_moves(make, pool, device, arrange_a_crash):
    guilty, other = (make(add(k), device=[device, "cpu"], isolated=pool) for k in (1, 2))
    for _ in range(3):
        assert other.run(None, FEED)[0][0] == 2
        arrange_a_crash(guilty)
        with pytest.raises(WorkerCrashedError):
            guilty.run(None, FEED)
    assert (guilty.run(None, FEED)[0][0], guilty.device) == (1, "cpu")
    assert (other.run(None, FEED)[0][0], other.device) == (2, device)
    assert make(add(3), device=[device, "cpu"], isolated=pool).device == device


def test_a_driver_crash_that_one_model_causes_counts_against_it_alone(gpu, make, pool):
    def arrange_a_crash(_):
        gpu.fail("segv", once=True)

    check_that_only_the_guilty_model_moves(make, pool, "webgpu", arrange_a_crash)


def test_a_rehearsed_crash_counts_against_its_model_alone(make, pool):
    with fake_device("cuda:0"):
        check_that_only_the_guilty_model_moves(make, pool, "cuda:0", crash_next_run)


def test_a_lost_devices_error_does_not_reach_a_caller_with_a_short_timeout(gpu, isolate):
    session = isolate(add(1), device=BOTH, retries=3, timeout=0.1, load_timeout=60, warmup=FEED)
    gpu.fail("lost")

    def served_by_the_cpu():
        with contextlib.suppress(DeadlineError, WorkerCrashedError):
            assert session.run(None, FEED)[0][0] == 1
            return session.device == "cpu"

    until(served_by_the_cpu)


@pytest.mark.parametrize("seconds", [4, pytest.param(12, marks=pytest.mark.slow)])
def test_a_first_run_that_compiles_for_long_is_no_hang(gpu, isolate, seconds):
    events = []
    settings = {"timeout": 0.1, "load_timeout": 60, "on_event": events.append}
    session = isolate(shaders(seconds), device=BOTH, **settings)
    gpu.fail("compile")

    def served():
        with contextlib.suppress(DeadlineError):
            return session.run(None, FEED)

    until(served, 60)
    assert session.device == "webgpu" and [event.kind for event in events] == ["loaded"]


SLEEP = """
    import contextlib, psutil
    def sleep():
        "As when a laptop's lid is closed. The test wakes this process, which wakes the others."
        family = psutil.Process().children(recursive=True)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        signal.raise_signal(signal.SIGSTOP)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
"""


def script_that_sleeps(code, seconds):
    """Run `code`, and let `seconds` pass when it calls `sleep()`."""
    command = [sys.executable, "-c", source(SLEEP + code)]
    with psutil.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as app:
        try:
            until(lambda: app.poll() is not None or app.status() == psutil.STATUS_STOPPED)
            assert app.poll() is None, app.stderr.read()
            time.sleep(seconds)
            app.resume()
            errors = app.communicate(timeout=60)[1]
        finally:
            if app.poll() is None:
                app.kill()
    assert app.returncode == 0, errors


@posix_only
def test_sleeping_through_a_probe_condemns_no_device(gpu, isolate):
    code = """
    from support import gpu
    gpu.fail("compile", once=True)  # which keeps the probe busy for a second
    Background(lambda: until(gpu.struck) and sleep())
    settings = dict(isolated=True, load_timeout=4, warmup=FEED)
    with safeort.InferenceSession(add(1), device=["webgpu", "cpu"], **settings) as session:
        assert session.device == "webgpu", session.device
    """
    script_that_sleeps(code, 4)
    assert isolate(add(1), device=BOTH, load_timeout=4).device == "webgpu"  # the next launch


@posix_only
def test_sleeping_through_a_warmup_condemns_no_device():
    code = """
    def on_progress(stage, device):
        if (stage, device) == ("warming", "cuda:0"):
            threading.Timer(0.01, sleep).start()
    settings = dict(isolated=True, load_timeout=2, warmup=turns(100_000), on_progress=on_progress)
    with safeort.testing.fake_device("cuda:0"):
        with safeort.InferenceSession(LOOP, device=["cuda:0", "cpu"], **settings) as session:
            assert session.device == "cuda:0", session.device
    """
    script_that_sleeps(code, 2)


@posix_only
@pytest.mark.slow
def test_sleeping_while_a_late_run_finishes_is_no_hang(gpu):
    code = """
    from support import gpu
    events = []
    settings = dict(isolated=True, load_timeout=6, on_event=events.append)
    with safeort.InferenceSession(shaders(2), device=["webgpu", "cpu"], **settings) as session:
        gpu.fail("compile")
        with pytest.raises(safeort.DeadlineError):
            session.run(None, FEED, timeout=0.1)
        sleep()
        session.run(None, FEED)
        assert [event.kind for event in events] == ["loaded"], events
    """
    script_that_sleeps(code, 7)


def test_a_bad_request_puts_no_second_copy_of_the_model_in_the_application(gpu, tmp_path):
    """The request is tried on the CPU, to learn whether it or the device is at fault."""
    code = """
        import onnx
        big = proto('''g (float[N] x, float[M] z, int64[1] i) => (float[N] y)
            {k = Gather(w, i) s = Add(x, z) y = Add(s, k)}''')
        big.graph.initializer.extend(weighted(1, 20_000_000).graph.initializer)  # 80 MB
        onnx.save(big, "m.onnx")
        del big
        session = safeort.InferenceSession("m.onnx", device=["webgpu", "cpu"])
        session.run(None, WEIGHTED_FEED | {"z": X})
        megabytes = [footprint()[2]]
        request = Background(session.run, None, WEIGHTED_FEED | {"z": X[:3]})
        until(lambda: megabytes.append(footprint()[2]) or not request.thread.is_alive())
        assert isinstance(request.error, safeort.SafeOrtError) and session.device == "webgpu"
        assert max(megabytes) < megabytes[0] + 40, (megabytes[0], max(megabytes))
        """
    script(code, cwd=tmp_path)
