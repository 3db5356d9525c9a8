"""What safeort does, and doesn't do, to the process that it lives in."""

from support import linux_only, posix_only, script
from support.models import add


def test_importing_and_using_it_leaves_no_mark():
    done = script(
        """
        import os, signal, sys, threading
        del os.environ["ORT_DISABLE_TELEMETRY"]
        handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
        before = handlers()
        import safeort
        assert not {"onnxruntime", "openvino", "asyncio", "subprocess"} & set(sys.modules)
        assert threading.active_count() == 1
        del os.environ["OPENVINO_TELEMETRY_OPTOUT"]
        import logging
        for device in ("cpu", "openvino:CPU"):
            with safeort.InferenceSession(MODEL, device=device, timeout=60) as session:
                session.run(None, {"x": [1.0]})
                try:
                    session.swap(b"junk")
                except safeort.SwapError:
                    pass
        assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
        assert handlers() == before and threading.active_count() == 1
        """,
        prelude=False,
        MODEL=add(1),
    )
    assert done.stdout + done.stderr == ""


@linux_only
def test_a_crash_and_its_report_use_no_network_and_no_signal_handler():
    script("""
        import psutil, safeort.testing
        def caught():  # as the kernel has them, so that handlers installed from C count too
            return next(line for line in open("/proc/self/status") if line.startswith("SigCgt"))
        def audit(event, arguments):
            if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo"):
                used.append(event)
        model, used = add(1), []
        Background(lambda: None).result()  # glibc takes a signal of its own with the first thread
        before = caught()
        sys.addaudithook(audit)
        with safeort.InferenceSession(model, isolated=True, retries=1) as session:
            safeort.testing.crash_next_run(session)
            session.run(None, FEED)
            for pid in (os.getpid(), *session.worker_pids):
                assert not psutil.Process(pid).net_connections("inet")
            assert (session.stats().crashes, used, caught()) == (1, [], before)
        """)


def test_settings_that_contradict_the_environment_are_refused():
    script("""
        with safeort.Environment(log_severity_level=3), safeort.Environment(log_severity_level=3):
            with pytest.raises(safeort.EnvironmentConflictError, match="log_severity_level=3"):
                safeort.Environment(log_severity_level=2)
            safeort.InferenceSession(add(1)).close()
            with pytest.raises(safeort.EnvironmentConflictError, match="before the first session"):
                safeort.Environment(threads=2)
        import onnxruntime
        onnxruntime.InferenceSession(add(1))  # hazard 12: nobody opted in, so raw sessions load
        """)


@linux_only
def test_threads_opts_into_one_pool():
    """Hazard 12."""
    script("""
        import onnxruntime
        with safeort.Environment(threads=3) as env:
            first = safeort.InferenceSession(add(1), env=env)
            threads = footprint()[0]
            raw = onnxruntime.SessionOptions()
            more = [safeort.InferenceSession(add(2), o, env=env) for o in (None, raw, None)]
            assert footprint()[0] == threads and raw.use_per_session_threads
            more.append(safeort.InferenceSession(add(2), isolated=True, env=env))
            assert all(session.run(None, FEED)[0][0] == 2 for session in more)
            with pytest.raises(safeort.EnvironmentConflictError):
                safeort.Environment(threads=4)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                sys.exit(int(first.run(None, FEED)[0][0]) - 1)
            assert os.waitpid(child, 0)[1] == 0
        """)


def test_without_onnxruntime_models_run_on_openvino():
    script("""
        sys.modules["onnxruntime"] = None
        with pytest.warns(safeort.FallbackWarning, match="pip install onnxruntime") as warned:
            providers = safeort.get_available_providers()
            with safeort.InferenceSession(add(1), providers=providers) as session:
                session.swap(add(2))
                assert (session.device, session.run(None, FEED)[0][0]) == ("openvino:CPU", 2)
                with pytest.raises(safeort.InvalidInputError):
                    session.run(None, {"x": X.astype(int)})
        assert len(warned) == 1
        with pytest.raises(safeort.DeviceUnavailableError, match="pip install onnxruntime"):
            safeort.InferenceSession(add(1), device="cuda")
        sys.modules["openvino"] = None
        with pytest.raises(safeort.DeviceUnavailableError, match="pip install openvino"):
            safeort.InferenceSession(add(1))
        """)


@posix_only
def test_a_fork_waits_for_another_thread_to_finish_importing_it():
    code = """
        import os, sys, threading, time, safeort
        threading.Thread(target=lambda: safeort.WorkerPool).start()
        while "safeort._api.public" not in sys.modules:
            time.sleep(0.001)
        if not (child := os.fork()):
            os._exit(not hasattr(sys.modules["safeort._api.public"], "__all__"))
        assert os.waitpid(child, 0)[1] == 0
        """
    script(code, prelude=False)
