"""File descriptors go back to the application, and running short of them fails no call."""

import pytest

from support import posix_only, script

pytestmark = posix_only

BURST = """
    import resource
    sessions = [safeort.InferenceSession(LOOP, isolated=True) for _ in range(SESSIONS)]
    for session in sessions:
        session.run(None, turns(1))
    before = footprint()[1]
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (before + SPARE, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    together = threading.Barrier(THREADS)
    def run(session):
        together.wait()
        return session.run(None, turns(5000))[0][0]
    for session in sessions:
        calls = [Background(run, session) for _ in range(THREADS)]
        assert [call.result() for call in calls] == [5000] * THREADS
"""


def test_a_call_waits_when_descriptors_run_short():
    script(BURST, SESSIONS=1, THREADS=30, SPARE=10)


@pytest.mark.slow
def test_the_descriptors_of_a_burst_go_back():
    afterwards = """
    time.sleep(5)
    assert footprint()[1] <= before + 4 * SESSIONS, (before, footprint()[1])
    """
    script(BURST + afterwards, SESSIONS=6, THREADS=100, SPARE=200)


def test_forking_between_kept_results_costs_no_descriptors():
    script("""
        session, kept, counts = safeort.InferenceSession(add(1), isolated=True), [], []
        for k in range(20):
            kept += session.run(None, {"x": np.full(100_000, k, "f")})
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
            counts.append(footprint()[1])
        assert counts[-1] <= counts[2] + 2, counts
        assert all((result == k + 1).all() for k, result in enumerate(kept))
        """)


def test_a_kept_result_holds_no_descriptor():
    script("""
        def result(k):
            with safeort.InferenceSession(add(k), isolated=True) as session:
                return session.run(None, {"x": np.zeros(1_000_000, "f")})[0]
        result(1)  # whatever safeort opens once for the whole process is now open
        before = footprint()[1]
        kept = result(2)
        until(lambda: footprint()[1] <= before, 5)
        assert (kept == 2).all()
        """)
