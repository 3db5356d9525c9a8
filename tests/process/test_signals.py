import os

import pytest

from safeort._system import processes

from support import linux_only, posix_only, script

pytestmark = posix_only


@pytest.mark.slow
def test_close_returns_after_thousands_of_interrupts(mode):
    script(
        """
        import random
        random.seed(0)
        session = safeort.InferenceSession(add(1), **MODE)
        armed = False
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        options = safeort.RunOptions()
        variants = [{}, {"timeout": 60}, {"run_options": options}]
        def run_for_ever(keywords):  # apart, because some Pythons let a bare loop escape its `try`
            while True:
                assert session.run(None, FEED, **keywords)[0][0] == 1
        # Each interrupt of an isolated run costs a new worker.
        for turn in range(8 if MODE["isolated"] else 5000):
            assert session.run(None, {"x": X + turn})[0][0] == turn + 1
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4), 0.01)
                run_for_ever(variants[turn % 3])
            except KeyboardInterrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert calls_in_flight(session) == 0
        Background(session.close).result()
        """,
        MODE=mode,
    )


@linux_only
@pytest.mark.parametrize("operation", ["borrow", "swap", "close"])
@pytest.mark.slow
def test_an_interrupt_leaves_no_worker_or_descriptor_behind(operation):
    """One interrupt for each try, as the nth of safeort's functions starts."""
    script(
        """
        import gc, itertools, psutil
        def interrupt_at(n, call):
            calls = itertools.count()
            def profile(frame, event, _):
                ours = frame.f_globals["__name__"].startswith("safeort.")
                # What a profile function raises here skips every `try`, as no real interrupt does.
                ours &= frame.f_code.co_name not in ("__del__", "_guarded")
                if event == "call" and ours and next(calls) == n:
                    raise KeyboardInterrupt
            sys.setprofile(profile)
            try:
                call()
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            return next(calls) > n
        def borrow():
            with session.borrow():
                with pytest.raises(safeort.InvalidInputError):  # which spares the worker
                    session.run_with_ort_values(["y"], {})
        def left():
            gc.collect()
            return len(psutil.Process().children()), footprint()[1]
        session = safeort.InferenceSession(add(1), isolated=True)
        session.swap(add(1))
        before = left()
        for n in itertools.count(step={"borrow": 1, "close": 4, "swap": 13}[OPERATION]):
            if OPERATION == "borrow":
                hit = interrupt_at(n, borrow)
            elif OPERATION == "swap":
                hit = interrupt_at(n, lambda: session.swap(add(1)))
            else:
                with safeort.InferenceSession(add(1), isolated=True) as other:
                    hit = interrupt_at(n, other.close)
                del other
            if not hit:
                break
            assert n < 2000
        assert n > 30
        gc.collect()
        Background(session.swap, add(2)).result()
        until(lambda: left() == before, 10)
        Background(session.close).result()
        """,
        OPERATION=operation,
    )


def test_an_interrupt_leaves_no_named_shared_memory(monkeypatch):
    import _posixshmem

    def interrupted(name, *arguments):
        os.close(shm_open(name, *arguments))
        names.append(name)
        raise KeyboardInterrupt

    shm_open, names = _posixshmem.shm_open, []
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(_posixshmem, "shm_open", interrupted)
    with pytest.raises(KeyboardInterrupt):
        processes.create_memory(4096)
    with pytest.raises(FileNotFoundError):
        shm_open(names[0], os.O_RDONLY)


def test_an_interrupt_as_a_file_is_opened_does_not_lose_it():
    script(
        """
        import _thread, functools, operator
        from safeort._system.descriptors import Descriptor
        # All in C, so that the signal is waiting when the number reaches Python.
        steps = zip(map(os.dup, [2]), map(_thread.interrupt_main, [signal.SIGINT]))
        opener = functools.partial(next, map(operator.itemgetter(0), steps))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        before = footprint()[1]
        with pytest.raises(KeyboardInterrupt):
            Descriptor(opener)
        assert footprint()[1] == before
        """
    )


def test_no_interrupt_leaves_a_lock_held():
    script("""
        import random
        from safeort._base.sync import Lock
        random.seed(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def hold(lock):
            with lock, lock:
                pass
        def hold_for_ever(lock):
            while True:
                hold(lock)
        for _ in range(3000):
            lock = Lock()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, random.uniform(2e-5, 1e-4))
                hold_for_ever(lock)
            assert not lock._is_owned()
        """)


@pytest.mark.slow
def test_a_signal_handler_can_close_the_session_that_it_interrupted(mode):
    script(
        """
        import random
        random.seed(0)
        for _ in range(2 if MODE["isolated"] else 60):
            events = []
            session = safeort.InferenceSession(add(1), on_event=events.append, **MODE)
            pids = session.worker_pids
            signal.signal(signal.SIGALRM, lambda *_: session.close())
            def serve():
                try:
                    while True:
                        assert session.run(None, FEED)[0][0] == 1
                        session.run_with_ort_values(None, FEED)
                except safeort.ClosedError:
                    pass
            other = Background(serve)
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 5e-3))
            serve()
            other.result()
            until(lambda: events[-1].kind == "closed")
            until(lambda: not any(map(alive, pids)))
        """,
        MODE=mode,
    )


@pytest.mark.slow
def test_a_signal_handlers_own_exception_is_not_translated(mode):
    script(
        """
        def expire(*_):
            raise RuntimeError("mine")
        session = safeort.InferenceSession(SLOW, **MODE)
        signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(RuntimeError, match="^mine$"):
            session.run(None, MEDIUM_FEED)
        assert session.run(None, QUICK_FEED)[0][0, 0] == 1
        """,
        MODE=mode,
    )


@pytest.mark.slow
def test_an_alarms_timeout_error_is_not_taken_for_one_of_the_systems(mode):
    script(
        """
        import random
        random.seed(0)
        def expire(*_):
            raise TimeoutError("mine")
        def serve():
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline and not lost:
                session.run(None, feed)
        session, lost = safeort.InferenceSession(add(1), **MODE), []
        feed = {"x": np.zeros(90_000, "f")}
        signal.signal(signal.SIGALRM, expire)
        sys.unraisablehook = lost.append  # Python drops what is raised inside any finalizer
        for _ in range(1000):
            try:
                serve()
            except TimeoutError as error:
                assert str(error) == "mine"
            else:
                assert lost.pop()
        assert (session.run(None, feed)[0] == 1).all()
        """,
        MODE=mode,
    )


def test_a_signal_handler_that_would_wait_for_itself_is_told_so():
    script("""
        session = safeort.InferenceSession(add(1), isolated=True)
        signal.signal(signal.SIGALRM, lambda *_: session.run(None, FEED))
        safeort.testing.hang_next_run(session)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(safeort.UnsupportedError, match="signal handler"):
            session.run(None, FEED)
        assert session.run(None, FEED)[0][0] == 1
        """)
