"""Ctrl-C always reaches the program, and what it interrupted works afterwards."""

import pytest

from support import linux_only, posix_only, script
from support.models import add

INTERRUPT_AT = """
    import gc, itertools
    def interrupt_at(n, call, *arguments):
        "Raise at the nth place where Python would look for a signal. False if there are fewer."
        places = itertools.count()
        def profile(frame, event, _):
            if event in ("call", "c_return") and next(places) == n:
                raise KeyboardInterrupt
        try:
            sys.setprofile(profile)
            call(*arguments)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return next(places) > n
"""

LARGE_RUNS = """
    session = safeort.InferenceSession(add(1), isolated=True)
    def feed(k):  # a run that repeats the last one's shapes may take a shorter path
        return {"x": np.full(100_000 + (0 if REPEAT else k), k, "f")}
    session.run(None, feed(0))
    pids = session.worker_pids
    gc.freeze()  # so that each collection is quick
    for n in itertools.count():
        if not interrupt_at(n, session.run, None, feed(3 * n)):
            break
        gc.collect()
        results = {k: session.run(None, feed(k))[0] for k in (3 * n + 1, 3 * n + 2)}
        assert all((result == k + 1).all() for k, result in results.items()), n
        del results
        if not TO_THE_END and session.worker_pids != pids:
            break
    assert n > 10
"""


def test_an_interrupt_in_a_large_run_harms_no_later_run():
    """It stops early if an interrupt costs a new worker, since starting each one takes long."""
    script(INTERRUPT_AT + LARGE_RUNS, REPEAT=False, TO_THE_END=False)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("repeat", [False, True])
def test_an_interrupt_anywhere_in_a_large_run_harms_no_later_run_and_keeps_no_memory(repeat):
    afterwards = """
    results = [session.run(None, feed(0)) for _ in range(500)]  # 200 MB
    del results
    worker = psutil.Process(session.worker_pids[0])
    until(lambda: worker.memory_info().shared < 150e6, 10)
    """
    script(INTERRUPT_AT + LARGE_RUNS + afterwards, REPEAT=repeat, TO_THE_END=True)


REQUEST = """
    compiled = safeort.openvino.Core().compile_model(PATH, "CPU")
    request = compiled.create_infer_request()
    request.infer(X)
"""


@pytest.fixture
def path(tmp_path):
    pytest.importorskip("openvino")
    (tmp_path / "m.onnx").write_bytes(add(1))
    return str(tmp_path / "m.onnx")


def test_an_interrupt_anywhere_in_infer_leaves_the_request_free(path):
    code = """
    for n in itertools.count():
        if not interrupt_at(n, request.infer, X):
            break
        request.wait()
        assert request.infer(X + n)[0][0] == n + 1
    assert n > 3
    """
    script(INTERRUPT_AT + REQUEST + code, PATH=path)


@posix_only
@pytest.mark.slow
def test_thousands_of_real_interrupts_leave_the_request_free(path):
    code = """
    import random
    random.seed(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    def infer_for_ever():
        while True:
            request.infer(X)
    for n in range(10_000):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
            infer_for_ever()
        except (KeyboardInterrupt, TypeError):  # OpenVINO's bindings can turn one into the other
            pass
        request.wait()
        assert request.infer(X + n)[0][0] == n + 1
    """
    script(REQUEST + code, PATH=path)


@posix_only
def test_no_interrupt_is_lost_in_the_finalizer_of_a_dropped_binding():
    script("""
        import random
        random.seed(0)
        session, lost = safeort.InferenceSession(add(1)), []
        def predict():
            binding = session.io_binding()
            binding.bind_cpu_input("x", X)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            return binding.copy_outputs_to_cpu()
        def predict_until_one_is_lost():
            while not lost:
                predict()
        predict()
        sys.unraisablehook = lost.append
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
                predict_until_one_is_lost()
            except (KeyboardInterrupt, TypeError):  # onnxruntime can turn one into the other
                pass
            assert not lost, (lost[0].exc_type, lost[0].object)
        assert predict()[0][0] == 1
        """)
