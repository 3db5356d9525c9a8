"""`WorkerPool.import_module`: crashes, hangs, Ctrl-C, replacing workers, forks and closing."""

from pathlib import Path

import pytest

import safeort
from safeort._engine import policy
from safeort._workers.host.backend import IsolatedBackend

from support import SEGFAULT, Background, alive, posix_only, script, until
from support.models import X, add

PROGRAMS = str(Path(__file__).with_name("programs"))


@pytest.fixture(autouse=True)
def _toy_can_be_found(monkeypatch):
    monkeypatch.syspath_prepend(PROGRAMS)


def test_a_crash_loses_objects_but_not_the_module_or_sessions(tmp_path):
    with safeort.WorkerPool(2) as pool:
        session, toy = safeort.InferenceSession(add(1), isolated=pool), pool.import_module("toy")
        thing, make, stop = toy.Thing(), toy.Thing.create, toy.Status.STOP
        close = thing.close
        with pytest.raises(safeort.WorkerCrashedError, match="toy") as found:
            toy.call_on_threads(lambda _: toy.crash(tmp_path / "log"))
        assert found.value.reason == SEGFAULT and found.value.native_stack
        assert (tmp_path / "log").read_text() == "x"
        for use in close, lambda: thing.name, lambda: toy.echo([thing]), lambda: bool(thing):
            with pytest.raises(safeort.StaleHandleError, match=SEGFAULT):
                use()
        assert "StaleHandleError" in repr(thing)
        assert make().name == "outer" and toy.Status(1) is stop and toy.pid() in pool.pids
        assert (session.run(None, {"x": X})[0] == X + 1).all()


def test_a_hang_a_restart_and_closing(tmp_path):
    with safeort.WorkerPool() as pool:
        toy, hasty = pool.import_module("toy"), pool.import_module("toy", timeout=0.2)
        first = toy.pid()
        with pytest.raises(safeort.DeadlineError, match=r"timeout=0\.2"):
            toy.call(lambda: hasty.sleep(1000))
        thing = toy.Thing()
        assert toy.pid() != first
        pool.restart()
        with pytest.raises(safeort.StaleHandleError):
            thing.child()
        thing, call = toy.Thing(), Background(toy.hang, tmp_path / "flag")
        until((tmp_path / "flag").exists)
    for use in call.result, lambda: toy.hang, lambda: toy.freed, lambda: str(thing):
        with pytest.raises(safeort.ClosedError):
            use()
    with pytest.raises(safeort.ClosedError):
        pool.import_module("toy")


def test_a_callback_can_restart_the_pool_and_submodules_come_back():
    with safeort.WorkerPool() as pool:
        toy, xml = pool.import_module("toy", timeout=60), pool.import_module("xml")
        pool.import_module("xml.dom")
        for call in toy.call, toy.call_on_threads:
            first = toy.pid()
            call(lambda *_: pool.restart())
            until(lambda first=first: not alive(first))
        assert xml.dom.Node.TEXT_NODE == 3


def test_a_run_that_is_repeated_alone_does_not_wait_for_a_library(monkeypatch):
    """Other runs queue behind it, and the library may be waiting for one of those."""
    monkeypatch.setattr(policy, "next_step", lambda *_, **__: policy.Step.REPEAT_ALONE)
    with safeort.WorkerPool() as pool:
        session = safeort.InferenceSession(add(1), isolated=pool)
        toy, failures = pool.import_module("toy"), [safeort.InferenceError("once")]
        failures[0]._fault, run = "bystander", IsolatedBackend.run

        def fail_once(*arguments):
            if failures:
                raise failures.pop()
            return run(*arguments)

        monkeypatch.setattr(IsolatedBackend, "run", fail_once)
        (y,) = toy.call(lambda: Background(session.run, None, {"x": X}).result())
        assert (y == X + 1).all() and not failures


@pytest.mark.slow
def test_max_memory_spares_a_worker_for_as_long_as_it_holds_objects():
    with safeort.WorkerPool(max_memory=150 << 20) as pool:
        toy = pool.import_module("toy")
        first, thing = toy.pid(), toy.grow(keep=True)
        toy.sleep(2)
        assert thing.name == "thing" and pool.pids == (first,)
        del thing
        until(lambda: toy.pid() != first and not alive(first))


@posix_only
def test_ctrl_c_and_fork(tmp_path):
    script(
        """
        sys.path.append(PROGRAMS)
        with safeort.WorkerPool() as pool:
            toy = pool.import_module("toy")
            thing, parents = toy.Thing(), toy.pid()
            if not (child := os.fork()):
                with pytest.raises(safeort.StaleHandleError):
                    thing.child()
                del thing
                os._exit(toy.pid() == parents)
            assert os.waitpid(child, 0)[1] == 0
            with pytest.raises(KeyboardInterrupt):
                toy.call(lambda: signal.raise_signal(signal.SIGINT))
            assert thing.name == "thing"
            Background(lambda: until(lambda: os.path.exists("flag")) and os.kill(os.getpid(), 2))
            with pytest.raises(KeyboardInterrupt):
                thing.work("flag")
            assert thing.name == "thing" and toy.pid() == parents
            again = Background(thing.work, "second")
            time.sleep(0.1)
            os.remove("flag")
            until(lambda: os.path.exists("second") or again.error)
            os.remove("second")
            again.result()
            Background(lambda: until(lambda: os.path.exists("flag")) and os.kill(os.getpid(), 2))
            with pytest.raises(KeyboardInterrupt):
                thing.work("flag")
            pool.restart()  # which doesn't wait for that call
        """,
        cwd=tmp_path,
        PROGRAMS=PROGRAMS,
    )


@pytest.mark.slow
def test_a_program_can_exit_with_its_pool_open_and_a_function_in_the_library():
    code = """
        sys.path.append(PROGRAMS)
        toy = safeort.WorkerPool().import_module("toy")
        thing = toy.Thing()
        toy.fail() if FAIL else toy.subscribe(print)
        """
    assert script(code, PROGRAMS=PROGRAMS, FAIL=False).stderr == ""
    failed = script(code, PROGRAMS=PROGRAMS, FAIL=True, expect=1)
    assert failed.stderr.endswith("toy.ToyError: code 7: no good\n")


def test_a_reply_that_makes_no_sense_ends_the_worker():
    with safeort.WorkerPool() as pool:
        writer = pool.import_module("safeort._workers.worker.library_values").Writer
        lie = ["copy", "array", [["plain", [1]], ["copy", "dtype", ["|O"]], "12345678"]]
        lying = pool.import_module("builtins").eval(f"lambda *_: {lie}", {})
        with pytest.raises(safeort.WorkerCrashedError, match="corrupt reply"):
            writer.tree = lying
