"""The application may fork in C, close descriptors, monkey-patch and drop its privileges."""

import os

import pytest

from safeort._system import native

from support import linux_only, posix_only, python, script, source

pytestmark = posix_only


def test_children_forked_in_c_get_their_own_answers(mode):
    script(
        """
        import ctypes
        session = safeort.InferenceSession(add(1), timeout=60, **MODE)
        def ask(k):
            for size in (4, 4, 4, 4, 200_000, 200_000):
                (y,) = session.run(None, {"x": np.full(size, k, "f")})
                assert (y == k + 1).all()
            return y
        kept, pids, children = ask(0), session.worker_pids, []
        time.sleep(0.1)  # so that no thread of ours holds Python's lock at the fork
        for k in (1, 2):
            if not (child := ctypes.PyDLL(None).fork()):
                signal.alarm(60)
                ask(k)
                kept[:] = -1
                session.close()
                os._exit(0)
            children.append(child)
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
        assert (kept == 1).all() and ask(5)[0] == 6 and session.worker_pids == pids
        """,
        MODE=mode,
    )


def test_descriptors_that_the_application_has_reused_are_left_alone(isolated, tmp_path):
    script(
        """
        source = weighted(1, 2_000_000).SerializeToString()
        session = safeort.InferenceSession(source, isolated=ISOLATED)
        big = WEIGHTED_FEED | {"x": np.zeros(300_000, "f")}
        kept = [session.run(None, big)[0] for _ in range(3)]
        os.closerange(3, 256)
        files = [open(f"{k}.log", "w+b", buffering=0) for k in range(40)]
        for file in files:
            file.write(b"mine")
            file.seek(0)
        for feed in (WEIGHTED_FEED, big, big | {"x": kept[0]}):
            assert session.run(None, feed)[0][0] == feed["x"][0] + 1
        assert session.stats().crashes == 0
        session.close()
        del session, kept
        assert all(file.read() == b"mine" for file in files)
        """,
        cwd=tmp_path,
        ISOLATED=isolated,
    )


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
@pytest.mark.parametrize("first", [True, False], ids=["patched first", "patched later"])
def test_calls_and_timeouts_work_under_green_threads(library, first):
    pytest.importorskip(library)
    patch = {
        "gevent": "from gevent import monkey; monkey.patch_all()\n",
        "eventlet": "import eventlet; eventlet.monkey_patch()\n",
    }[library]
    code = """
        for isolated in (False, True):
            session = safeort.InferenceSession(LOOP, isolated=isolated, retries=1)
            try:
                session.run(None, turns(10**12), timeout=0.1)
            except safeort.DeadlineError:
                print("late")
            if isolated:
                safeort.testing.crash_next_run(session)
            answers = []
            session.run_async(None, turns(2), lambda results, *_: answers.extend(results), None)
            print(session.run(None, turns(3))[0][0], until(lambda: answers)[0][0])
            session.close()
        """
    imports = "import numpy, safeort.testing, safeort._workers.host.backend\n"
    done = python("-c", (patch + imports if first else imports + patch) + source(code))
    assert done.stdout.split() == ["late", "3.0", "2.0"] * 2, done.stderr


def test_a_replacement_starts_as_the_first_worker_did(tmp_path):
    script(
        """
        import psutil
        os.environ["FLAVOUR"], folder = "first", os.getcwd()
        session = safeort.InferenceSession(add(1), isolated=True)
        os.environ.update(FLAVOUR="second", PYTHONHOME="/nowhere")
        os.chdir("/")
        sys.path.clear()
        for change in (lambda: kill(session.worker_pids[0]), lambda: session.swap(add(1))):
            worker = psutil.Process(session.worker_pids[0])
            change()
            assert session.run(None, FEED)[0][0] == 1 and session.worker_pids != (worker.pid,)
            assert psutil.Process(session.worker_pids[0]).environ()["FLAVOUR"] == "first"
        """,
        cwd=tmp_path,
    )


@linux_only
@pytest.mark.skipif(getattr(os, "geteuid", lambda: 1)() != 0, reason="needs root")
def test_close_ends_a_worker_that_we_may_no_longer_signal():
    script("""
        session = safeort.InferenceSession(add(1), isolated=True)
        (pid,) = session.worker_pids
        os.setuid(65534)
        session.close()
        assert not os.path.exists(f"/proc/{pid}")
        """)


@linux_only
@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/a/b\n", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}),
    ],
)
def test_a_cpu_quota_limits_the_threads(tmp_path, monkeypatch, listing, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    read = native._read
    monkeypatch.setattr(native, "CGROUPS", str(tmp_path))
    monkeypatch.setattr(native, "_read", lambda p: listing if p.startswith("/proc") else read(p))
    monkeypatch.setattr(native, "_quota", native._quota.__wrapped__)
    assert native.usable_cores() == 1


@linux_only
def test_a_workers_threads_stay_inside_the_cpu_mask():
    script("""
        mask = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, mask)
        with safeort.InferenceSession(add(1), isolated=True) as session:
            threads = os.listdir(f"/proc/{session.worker_pids[0]}/task")
            assert all(os.sched_getaffinity(int(thread)) == mask for thread in threads)
        """)


def test_the_exit_needs_no_new_thread(mode):
    done = script(
        """
        import atexit
        from safeort._base import unpatched
        session = safeort.InferenceSession(add(1), timeout=60, **MODE)
        def refuse(*_):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        def last_words():
            unpatched.thread.start_new_thread = refuse
            print(session.run(None, FEED)[0][0], *session.worker_pids)
        atexit.register(last_words)
        """,
        MODE=mode,
    )
    assert done.stdout.startswith("1.0") and not done.stderr


@linux_only
def test_results_hold_only_their_own_memory_and_a_fork_copies_none():
    script("""
        import psutil
        def shared():
            return psutil.Process().memory_info().shared >> 20
        source = model("g (float[N] x) => (float[N] y, float[M] z) <int64[1] a = {0}, "
                       "int64[1] b = {100000}> {y = Neg(x) z = Slice(x, a, b)}")
        with safeort.InferenceSession(source, isolated=True) as session:
            before, x = shared(), np.ones(10_000_000, "f")
            kept = []
            for _ in range(4):
                y, z = session.run(None, {"x": x})
                kept.append(z)
            assert y.sum() == -1e7 and shared() > before + 35
            if not (child := os.fork()):
                y[0] = 7
                os._exit(psutil.Process().memory_full_info().uss > 30 << 20)
            y[1] = 8
            assert os.waitpid(child, 0)[1] == 0 and y[0] == -1
            assert session.run(None, {"x": y})[0][:3].tolist() == [1, -8, 1]
            del y
            until(lambda: shared() < before + 10)
        assert all((z == 1).all() for z in kept)
        """)


@posix_only
def test_a_models_copy_outlives_the_closing_of_every_descriptor(tmp_path):
    script(
        """
        import copy, gc, pathlib
        save_external(pathlib.Path("m.onnx"), 2, size)
        sources = ["m.onnx", weighted(2, size).SerializeToString()]
        sessions = [safeort.InferenceSession(source) for source in sources]
        os.remove("m.onnx.data")
        os.closerange(3, 1024)
        mine = [open(f"mine{n}", "w+b", buffering=0) for n in range(12)]
        for session in sessions:
            with copy.copy(session) as twin, session:
                assert twin.run(None, WEIGHTED_FEED)[0][0] == 2
                session.swap(isolated=True)
                assert session.run(None, WEIGHTED_FEED)[0][0] == 2
        del sessions, session, twin
        gc.collect()
        assert all(file.write(b"x") and file.tell() == 1 for file in mine)
        """,
        size=1_100_000,  # floats: enough for the copy to be a file
        cwd=tmp_path,
    )
