import json
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest

import safeort
from safeort import DeadlineError, SwapError, UnsupportedError, WorkerCrashedError
from safeort._workers.host import pool
from safeort._workers.host.lane import Lane
from safeort._workers.protocol import messages
from safeort.testing import crash_next_run, hang_next_run

from support import (
    SEGFAULT,
    WINDOWS,
    Background,
    alive,
    backend_of,
    calls_in_flight,
    kill,
    posix_only,
    start_run,
    until,
    x86_only,
)
from support.models import (
    DIVIDE,
    FATAL_DIVISION,
    FEED,
    FINE_DIVISION,
    MEDIUM_FEED,
    QUICK_FEED,
    SLOW,
    SLOW_FEED,
    WEIGHTED_FEED,
    X,
    add,
    model,
    save_external,
)


@x86_only
def test_a_real_native_crash_is_an_exception(isolate):
    """Hazard 14."""
    events = []
    session = isolate(DIVIDE, on_event=events.append)
    with pytest.raises(WorkerCrashedError) as caught:
        session.run(None, FATAL_DIVISION)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.reason.startswith("STATUS_INTEGER_" if WINDOWS else "SIGFPE")
    assert (error.phase, error.device) == ("run", "cpu") and "Current thread" in error.stderr
    assert session.run(None, FINE_DIVISION)[0].tolist() == [2]
    until(lambda: [event.kind for event in events] == ["loaded", "crashed", "restarted"])
    report = json.loads(error.to_json())
    assert (report["version"], report["reason"]) == (1, error.reason)
    assert "2147483648" not in error.to_json()


def test_the_restarted_worker_serves_the_model_that_was_loaded(isolate, device, tmp_path):
    weights = save_external(tmp_path / "m.onnx", 5, size=2_000_000)
    session = isolate(tmp_path / "m.onnx", device=device)
    kept = session.run(None, WEIGHTED_FEED | {"x": np.zeros(100_000, np.float32)})[0]
    save_external(tmp_path / "m.onnx", 6)
    weights.unlink()
    crash_next_run(session)
    with pytest.raises(WorkerCrashedError) as caught:
        session.run(None, WEIGHTED_FEED)
    assert caught.value.reason == SEGFAULT
    assert caught.value.exit_code == (0xC0000005 if WINDOWS else -signal.SIGSEGV)
    assert session.run(None, WEIGHTED_FEED)[0][0] == 5 and (kept == 5).all()


@pytest.fixture
def signal_in(monkeypatch):
    """Sends a signal to the next worker just as it is asked to enter a phase."""

    def arm(phase, number):
        exchange, armed = Lane.exchange, [True]
        kind = {"start": messages.Apply, "load": messages.Load, "unload": messages.Drop}[phase]

        def signal_and_exchange(self, errand, request, control):
            if isinstance(request.body, kind) and armed:
                armed.clear()
                if phase != "start" and number != signal.SIGSTOP:  # once it has the request
                    request = request._replace(body=messages.Apply(signal.raise_signal, (number,)))
                else:
                    os.kill(self.process.pid, number)
            return exchange(self, errand, request, control)

        monkeypatch.setattr(Lane, "exchange", signal_and_exchange)

    return arm


@posix_only
@pytest.mark.parametrize("name", ["SIGSEGV", "SIGABRT", "SIGKILL"])
def test_a_signal_in_each_phase(isolate, signal_in, name):
    number, events = getattr(signal, name), []
    session = isolate(SLOW, on_event=events.append)
    for phase in ("start", "load"):
        signal_in(phase, number)
        with pytest.raises(WorkerCrashedError) as caught:
            isolate(add(1))
        assert (caught.value.reason, caught.value.phase) == (name, phase)
        signal_in(phase, number)
        with pytest.raises(SwapError) as refused:
            session.swap(add(1))
        assert refused.value.__cause__.reason == name

    run = start_run(session, SLOW_FEED)
    os.kill(session.worker_pids[0], number)
    with pytest.raises(WorkerCrashedError) as caught:
        run.result()
    assert (caught.value.reason, caught.value.phase) == (name, "run")
    session.run(None, QUICK_FEED)

    os.kill(session.worker_pids[0], number)  # idle, and perhaps not yet dead when the run comes
    assert session.run(None, QUICK_FEED)[0][0, 0] == 1

    signal_in("unload", number)
    session.close()
    deaths = [event.error.phase for event in events if event.kind == "crashed"]
    assert deaths == ["run", "idle", "close"] and session.stats().crashes == 3


@posix_only
@pytest.mark.slow
def test_a_frozen_worker_in_each_phase(isolate, signal_in):
    for phase in ("start", "load"):
        signal_in(phase, signal.SIGSTOP)
        with pytest.raises(DeadlineError, match="load_timeout"):
            isolate(add(1), load_timeout=1.5)
    session = isolate(add(1))
    strings = {"x": [0.0] * 10}
    for feed in (strings, {"x": np.zeros(3_000_000, np.float32)}):
        session.run(None, FEED)
        (pid,) = session.worker_pids
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(DeadlineError):
            session.run(None, feed, timeout=0.2)
        until(lambda: not alive(pid))  # noqa: B023
    session.run(None, FEED)
    (pid,) = session.worker_pids
    signal_in("unload", signal.SIGSTOP)
    session.close()
    assert not alive(pid)


def test_a_worker_that_died_idle_costs_no_error(isolate):
    session = isolate(add(1))
    for _ in range(3):
        (pid,) = session.worker_pids
        kill(pid)
        assert session.run(None, FEED)[0][0] == 1 and session.worker_pids != (pid,)
    assert session.stats().failures == 0


def test_retries(isolate):
    session = isolate(add(1), retries=1)
    crash_next_run(session)
    assert session.run(None, FEED)[0][0] == 1
    crash_next_run(session)
    crash_next_run(session)
    with pytest.raises(WorkerCrashedError):
        session.run(None, FEED)
    assert (session.stats().crashes, session.stats().failures) == (3, 1)


def test_a_crash_loop_backs_off_but_never_disables_the_session(isolate, monkeypatch):
    session, waits = isolate(add(1)), []
    backoff = pool.backoff
    monkeypatch.setattr(pool, "backoff", lambda failures: waits.append(backoff(failures)) or 0)
    for _ in range(6):
        crash_next_run(session)
        with pytest.raises(WorkerCrashedError):
            session.run(None, FEED)
    assert session.run(None, FEED)[0][0] == 1
    assert [wait for wait in waits if wait] == [0.1, 0.2, 0.4]


@posix_only
def test_a_failed_restart_is_an_error_and_the_next_call_tries_again(isolate, signal_in):
    session = isolate(add(1))
    signal_in("load", signal.SIGABRT)
    kill(session.worker_pids[0])
    with pytest.raises(WorkerCrashedError, match="during load: SIGABRT"):
        session.run(None, FEED)
    assert session.run(None, FEED)[0][0] == 1


def test_a_deadline_is_hard_inside_one_operator(isolate):
    session = isolate(model("g (float[N, N] x) => (float[N, N] y) {y = MatMul(x, x)}"))
    (pid,) = session.worker_pids
    with pytest.raises(DeadlineError):
        session.run(None, {"x": np.ones((5000, 5000), np.float32)}, timeout=0.5)
    until(lambda: not alive(pid))
    assert session.stats().crashes == 0
    assert session.run(None, QUICK_FEED)[0][0, 0] == 1


def test_a_worker_that_will_not_die_is_replaced_all_the_same(isolate, monkeypatch):
    session = isolate(add(1))
    (pid,) = session.worker_pids
    (process,) = backend_of(session)._ready
    monkeypatch.setattr(process.child, "kill", lambda: None)  # as if it were stuck in the kernel
    hang_next_run(session)
    with pytest.raises(DeadlineError):
        session.run(None, FEED, timeout=0.1)
    assert session.run(None, FEED)[0][0] == 1 and alive(pid)
    kill(pid)


def test_a_load_that_fails_on_a_working_device_keeps_its_error(isolate):
    with pytest.raises(DeadlineError):
        isolate(add(1), device=["coreml", "cpu"], load_timeout=1e-3)


def test_short_deadlines_cannot_starve_a_restart(isolate):
    session = isolate(add(1), timeout=0.05)
    hang_next_run(session)
    misses = 0
    while True:
        try:
            assert session.run(None, FEED)[0][0] == 1
            break
        except DeadlineError:
            misses += 1
    assert misses >= 1


def test_a_deadline_counts_the_wait_for_a_worker(isolate):
    session = isolate(add(1))
    hang_next_run(session)
    hung = start_run(session, FEED)
    with pytest.raises(DeadlineError):
        session.run(None, FEED, timeout=0.1)
    session.close(timeout=0)
    with pytest.raises(safeort.ClosedError):
        hung.result()


def test_a_candidate_that_hangs_cannot_hurt_the_serving_model(isolate):
    session = isolate(add(1))
    pids = session.worker_pids
    with pytest.raises(SwapError) as caught:
        session.swap(SLOW, warmup=SLOW_FEED, timeout=0.1, load_timeout=1)
    assert isinstance(caught.value.__cause__, DeadlineError)
    assert session.run(None, FEED)[0][0] == 1 and session.worker_pids == pids


def test_a_crash_callback_may_use_the_session(isolate):
    answers = []

    def on_event(event):
        if event.kind in ("crashed", "restarted"):
            answers.append(session.run(None, FEED)[0][0])

    session = isolate(add(1), on_event=on_event)
    crash_next_run(session)
    with pytest.raises(WorkerCrashedError):
        session.run(None, FEED)
    until(lambda: len(answers) == 2)
    kill(session.worker_pids[0])
    until(lambda: answers == [1] * 4)


def test_rehearsals_need_isolation(make):
    with pytest.raises(UnsupportedError, match="isolated=True"):
        crash_next_run(make(add(1)))


def test_a_pool_serves_through_a_death(isolate, device):
    session = isolate(add(1), device=device, workers=2, retries=1)
    pids, done = session.worker_pids, threading.Event()
    assert len(pids) == 2

    def hammer(k):
        while not done.is_set():
            assert session.run(None, {"x": X + k})[0][0] == k + 1

    threads = [Background(hammer, k) for k in range(4)]
    kill(pids[0])
    until(lambda: session.stats().restarts == 1)
    assert pids[1] in session.worker_pids and len(session.worker_pids) == 2
    done.set()
    for thread in threads:
        thread.result()


def test_the_other_workers_serve_at_once(isolate, monkeypatch):
    session = isolate(add(1), workers=2, retries=1)
    monkeypatch.setattr(pool, "backoff", lambda _: 60)  # so that the replacement is far away
    crash_next_run(session)
    assert session.run(None, FEED)[0][0] == 1
    assert len(session.worker_pids) == 1


@posix_only
def test_a_swap_moves_all_workers_or_none(isolate, signal_in):
    session = isolate(add(1), workers=2)
    pids = session.worker_pids
    signal_in("load", signal.SIGKILL)
    with pytest.raises(SwapError):
        session.swap(add(2))
    assert session.worker_pids == pids
    session.swap(add(3))
    assert len(session.worker_pids) == 2 and not any(map(alive, pids))
    calls = [Background(lambda: {session.run(None, FEED)[0][0] for _ in range(50)}) for _ in "abcd"]
    assert all(call.result() == {3} for call in calls)


def test_a_device_that_takes_one_call_serves_them_in_the_order_that_they_came(gpu, isolate):
    session, served, calls = isolate(add(1), device="webgpu"), [], []

    def run(k):
        served.append(session.run(None, {"x": X + k})[0][0])

    gpu.fail("compile", once=True)  # which holds the first call up while the others come
    for k in range(6):
        calls.append(Background(run, k))
        until(lambda: calls_in_flight(session) + len(served) >= len(calls) and not gpu.armed())
        time.sleep(0.05)
    gpu.fail("slow")  # so that each answer is noted before the next one comes
    for call in calls:
        call.result()
    assert served == [1, 2, 3, 4, 5, 6]


def test_close_racing_runs_and_crashes(isolate):
    """One thread frees the model while others are inside it."""
    session = isolate(SLOW, workers=2)
    pids = session.worker_pids
    crash_next_run(session)
    calls = [Background(session.run, None, MEDIUM_FEED) for _ in range(4)]
    time.sleep(0.05)
    session.close(timeout=0.1)
    for run in calls:
        run.thread.join(60)
        assert run.value or isinstance(run.error, WorkerCrashedError | safeort.ClosedError)
    assert not any(map(alive, pids))
