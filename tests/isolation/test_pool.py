"""Several models, and several calls at once, in one worker."""

import gc
import json
import logging
import os
import pickle
import sys
import time

import numpy as np
import psutil
import pytest

import safeort
from safeort import (
    ClosedError,
    DeadlineError,
    ModelLoadError,
    SwapError,
    WorkerCrashedError,
    WorkerPool,
)
from safeort._system import processes
from safeort.testing import crash_next_run, hang_next_run

from support import (
    WINDOWS,
    Background,
    alive,
    children,
    initializers,
    kill,
    posix_only,
    script,
    start_run,
    until,
    x86_only,
)
from support.models import (
    DIVIDE,
    FATAL_DIVISION,
    FEED,
    FINE_DIVISION,
    LOOP,
    X,
    add,
    model,
    turns,
)

FOR_EVER = turns(10**12)


@pytest.fixture
def pool():
    with WorkerPool() as pool:
        yield pool
        pool.close(timeout=0)


def start_long_run(session):
    """A run that goes on until the function that is returned is called, and then succeeds."""
    feed = turns(10**12)
    run = start_run(session, feed)

    def finish():
        feed["n"][...] = 3  # which only a repeat of the call will see
        return run

    return finish


def test_twelve_models_serve_from_one_process_and_again_after_it_is_killed(make, pool):
    devices = ["cpu", "openvino:CPU"]
    sessions = [make(add(k), device=devices[k % 2], isolated=pool) for k in range(12)]
    assert pool.sessions == tuple(sessions)
    for _ in range(2):
        assert [session.run(None, FEED)[0][0] for session in sessions] == list(range(12))
        (pid,) = pool.pids
        assert {session.worker_pids for session in sessions} == {(pid,)}
        kill(pid)
        until(lambda: not alive(pid))  # noqa: B023
    assert all(session.stats().failures == 0 for session in sessions)


def test_closing_a_pool_closes_its_sessions_and_closing_a_session_leaves_the_pool(make):
    pool = WorkerPool(2).move()
    first, second = (make(add(k), isolated=pool) for k in (1, 2))
    pids = pool.pids
    first.close()
    assert (pool.sessions, pool.pids, second.worker_pids) == ((second,), pids, pids)
    assert second.run(None, FEED)[0][0] == 2 and len(pids) == 2
    pool.close()
    assert pool.closed and second.closed and pool.pids == () and not any(map(alive, pids))
    for use in (lambda: second.run(None, FEED), lambda: make(add(1), isolated=pool), pool.restart):
        with pytest.raises(ClosedError, match="WorkerPool was closed"):
            use()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_pool_that_is_dropped_lasts_as_long_as_its_sessions():
    session = safeort.InferenceSession(add(1), isolated=WorkerPool())
    (pid,) = session.worker_pids
    assert session.run(None, FEED)[0][0] == 1
    session.close()
    del session
    gc.collect()
    until(lambda: not alive(pid))


def test_a_short_call_does_not_wait_for_a_long_one(isolate):
    session = isolate(LOOP)
    with safeort.RunOptions() as options:
        long = start_run(session, FOR_EVER, options)
        assert session.run(None, turns(2))[0][0] == 2 and session.stats().in_flight == 1
        options.terminate = True
        with pytest.raises(safeort.InferenceError, match="terminate"):
            long.result()
    assert session.stats().in_flight == 0


@x86_only
@pytest.mark.parametrize("how", ["real", "rehearsed", "hung"])
def test_only_the_call_to_blame_fails(make, pool, how):
    events = []
    devices = ["cpu", "openvino:CPU"]
    bystander = make(LOOP, device=devices, isolated=pool, on_event=events.append)
    guilty = make(DIVIDE, isolated=pool)
    for _ in range(3):  # as many as would cost it its device
        finish = start_long_run(bystander)
        guilty.run(None, FINE_DIVISION)
        {"real": id, "rehearsed": crash_next_run, "hung": hang_next_run}[how](guilty)
        run = finish()
        with pytest.raises(DeadlineError if how == "hung" else WorkerCrashedError):
            guilty.run(None, FATAL_DIVISION, timeout=0.3 if how == "hung" else None)
        assert run.result()[0][0] == 3
    assert bystander.device == "cpu" and bystander.stats().failures == 0
    assert WINDOWS or {event.kind for event in events} == {"loaded", "restarted"}


def test_calls_are_repeated_one_at_a_time_when_blame_is_unclear(isolate):
    session = isolate(LOOP)
    runs = [finish() for finish in [start_long_run(session) for _ in range(3)]]
    kill(session.worker_pids[0])
    assert [run.result()[0][0] for run in runs] == [3, 3, 3]
    assert (session.stats().crashes, session.stats().failures) == (1, 0)


@x86_only
def test_a_candidate_that_crashes_never_touches_the_pool(make, pool):
    session, other = (make(add(k), isolated=pool) for k in (1, 2))
    pids = pool.pids
    with pytest.raises(SwapError) as caught:
        session.swap(DIVIDE, warmup=FATAL_DIVISION)
    assert isinstance(caught.value.__cause__, WorkerCrashedError)
    assert session.swap(add(3), warmup=FEED) == 2 and pool.pids == pids == session.worker_pids
    assert [each.run(None, FEED)[0][0] for each in (session, other)] == [3, 2]


def test_restart_fails_no_call(make):
    with WorkerPool(2) as pool:
        session, done = make(add(1), isolated=pool), []

        def hammer(k):
            while not done:
                assert session.run(None, {"x": X + k})[0][0] == k + 1

        threads = [Background(hammer, k) for k in range(3)]
        before = pool.pids
        pool.restart()
        done.append(True)
        for thread in threads:
            thread.result()
        assert len(pool.pids) == 2 and not any(map(alive, before))
        assert (session.stats().crashes, session.stats().failures) == (0, 0)


def test_a_worker_that_outgrows_max_memory_is_replaced(make):
    source = model(
        "g (int64[1] n) => (float y) {t = ConstantOfShape(n) y = ReduceSum<keepdims=0>(t)}"
    )
    with WorkerPool(max_memory=300 << 20) as pool:
        session, pids = make(source, isolated=pool), pool.pids
        assert session.run(None, {"n": [10]})[0] == 0 and pool.pids == pids
        session.run(None, {"n": [100 << 20]})
        until(lambda: session.run(None, {"n": [10]})[0] == 0 and not alive(pids[0]))
        assert session.stats().failures == 0 and session.stats().worker_memory < 300 << 20


def test_every_worker_gets_the_variables_and_the_initializer(make, tmp_path):
    notes = tmp_path / "é notes"
    with WorkerPool(variables={"NOTES": notes}, initializer=initializers.leave_a_note) as pool:
        session = make(add(1), isolated=pool)
        pids = [*pool.pids]
        kill(pids[0])
        session.run(None, FEED)
        pids += pool.pids
        with pickle.loads(pickle.dumps(session)) as twin:
            assert twin.run(None, FEED)[0][0] == 1 and twin.worker_pids != pool.pids
            pids += twin.worker_pids
    assert {f"{pid} InferenceSession" for pid in pids} <= set(notes.read_text().splitlines())


def test_a_python_operator_needs_an_initializer(make):
    extensions = pytest.importorskip("onnxruntime_extensions")
    graph = "g (float[N] x) => (float[N] y) {y = ai.onnx.contrib.Twice(x)}"
    source = model(graph, opset='18, "ai.onnx.contrib": 1')
    with safeort.SessionOptions() as options:
        options.register_custom_ops_library(extensions.get_library_path())
        with pytest.raises(ModelLoadError, match="initializer="):
            make(source, options, isolated=True)
        with WorkerPool(initializer=initializers.register_python_operator) as pool:
            assert make(source, options, isolated=pool).run(None, FEED)[0][3] == 6


def test_low_priority():
    with WorkerPool(priority="LOW") as pool:
        nice = psutil.Process(pool.pids[0]).nice()
    assert nice == psutil.BELOW_NORMAL_PRIORITY_CLASS if WINDOWS else nice > os.nice(0)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"size": 0}, ValueError, "from 1 to"),
        ({"priority": "high"}, ValueError, "low"),
        ({"max_memory": "2G"}, TypeError, "integer"),
        ({"variables": {"A=B": "c"}}, ValueError, "can't be set"),
        ({"initializer": lambda: None}, TypeError, "top level"),
        ({"initializer": initializers.fail}, ModelLoadError, "no such luck"),
    ],
)
def test_bad_settings_are_refused(keywords, error, words):
    with pytest.raises(error, match=words):
        WorkerPool(**keywords)


def test_what_a_worker_prints_reaches_the_logger(caplog):
    caplog.set_level(logging.INFO, "safeort")
    with WorkerPool(initializer=initializers.complain):
        until(lambda: "plain words" in caplog.text)
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert warning.message.endswith(": [W:onnxruntime:, x.cc:1] mind the gap")


def test_a_pool_keeps_a_spare_after_a_crash(isolate):
    def spares():
        return children() - others - set(session.worker_pids)

    others = children()
    session = isolate(add(1), retries=1)
    assert not spares()
    crash_next_run(session)
    session.run(None, FEED)
    (spare,) = until(spares)
    crash_next_run(session)
    session.run(None, FEED)
    assert session.worker_pids == (spare,)
    (spare,) = until(spares)
    session.close()
    assert not alive(spare)


def test_close_waits_for_a_spare_that_is_still_being_started(isolate, monkeypatch):
    def spawn_slowly(child, *arguments):
        spawn(child, *arguments)
        pids.append(child.pid)
        if len(pids) == 2:
            time.sleep(0.3)

    spawn, pids = processes.Child.spawn, []
    session = isolate(add(1), retries=1)
    monkeypatch.setattr(processes.Child, "spawn", spawn_slowly)
    crash_next_run(session)
    session.run(None, FEED)
    until(lambda: len(pids) == 2)  # the crashed worker's successor, and then the spare
    session.close()
    assert not alive(pids[1])


def test_events_come_in_order_with_the_sessions_name(isolate):
    events = []
    session = isolate(add(1), name="vad", on_event=events.append)
    for _ in range(2):
        crash_next_run(session)
        with pytest.raises(WorkerCrashedError, match="'vad'"):
            session.run(None, FEED)
        assert "crashed" in [event.kind for event in events[-2:]]
        session.run(None, FEED)
        hang_next_run(session)
        with pytest.raises(DeadlineError):
            session.run(None, FEED, timeout=0.1)
        session.run(None, FEED)
    session.close()
    round_ = ["crashed", "restarted", "hung", "restarted"]
    assert [event.kind for event in events] == ["loaded", *round_, *round_, "closed"]
    assert {event.name for event in events} == {"vad"} == {session.name}
    assert json.loads(events[3].error.to_json())["inputs"]["x"]["shape"] == [4]


def test_threads_do_not_race_for_a_worker(make, pool):
    sessions = [make(add(1), isolated=pool), make(add(1), isolated=True)]

    def hammer(k):
        for turn in range(300):
            x = np.full(1 + turn // 100 * 50_000, k, np.float32)
            assert (sessions[turn // 10 % 2].run(None, {"x": x})[0] == k + 1).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in [Background(hammer, k) for k in range(3)]:
            thread.result(100)
    finally:
        sys.setswitchinterval(interval)


@posix_only
def test_a_forked_child_gets_workers_of_its_own():
    script("""
        pool = safeort.WorkerPool()
        sessions = [safeort.InferenceSession(add(k), isolated=pool) for k in (1, 2)]
        pids = pool.pids
        if not (child := os.fork()):
            assert [session.run(None, FEED)[0][0] for session in sessions] == [1, 2]
            assert sessions[0].worker_pids == sessions[1].worker_pids == pool.pids != pids
            pool.close()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert sessions[0].run(None, FEED)[0][0] == 1 and pool.pids == pids
        """)


def test_an_initializer_that_fails_for_a_while_does_no_lasting_harm(make, tmp_path):
    obstacle, initializer = tmp_path / "obstacle", initializers.fail_while_the_file_exists
    with WorkerPool(variables={"OBSTACLE": obstacle}, initializer=initializer) as pool:
        session, pids = make(add(1), isolated=pool), pool.pids
        obstacle.touch()
        with pytest.raises(safeort.ModelLoadError, match="not now"):
            pool.restart()
        assert session.run(None, FEED)[0][0] == 1 and pool.pids == pids
        kill(pids[0])
        with pytest.raises(safeort.ModelLoadError, match="not now"):
            session.run(None, FEED)
        obstacle.unlink()
        assert session.run(None, FEED)[0][0] == 1


def test_a_hang_is_reported_though_the_session_is_closed_at_once(isolate):
    events = []
    with pytest.raises(safeort.DeadlineError), isolate(add(1), on_event=events.append) as session:
        safeort.testing.hang_next_run(session)
        session.run(None, FEED, timeout=0.1)
    kinds = [event.kind for event in events]
    assert kinds[:2] == ["loaded", "hung"] and kinds[-1] == "closed"
