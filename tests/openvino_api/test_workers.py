"""Requests, states and queues, when their worker is shared or dies."""

import numpy as np
import pytest

import safeort
import safeort.openvino as ov
from safeort import testing

from support import kill, until
from support.openvino_models import X4, A, B, accumulator, pair, products


@pytest.fixture
def pool():
    with safeort.WorkerPool() as pool:
        yield pool


def crashes(call, *arguments):
    with pytest.raises(safeort.WorkerCrashedError) as caught:
        call(*arguments)
    assert isinstance(caught.value, RuntimeError) and caught.value.reason
    return True


def test_after_a_crash_the_next_call_works():
    with ov.compile_model(pair((2, 3)), "CPU", isolated=True) as compiled:
        request, queue = compiled.create_infer_request(), ov.AsyncInferQueue(compiled, 2)
        request.get_tensor("a").data[:], request.get_tensor("b").data[:] = A, B
        total, seen = request.get_tensor("total").data, []
        queue.set_callback(lambda request, job: seen.append((job, request.results[0].sum())))

        def queued(job):
            queue.start_async([A, B], job)
            queue.wait_all()

        testing.crash_next_run(compiled)
        assert crashes(request.infer) and request.infer() and total.sum() == 21
        testing.crash_next_run(compiled)
        assert crashes(queued, "lost")
        queued("served")
        assert seen == [("served", 21)] and compiled([A, B])[0].sum() == 21


def test_a_property_that_was_set_outlives_a_crash():
    with ov.compile_model(pair((1, 3)), "BATCH:CPU(2)", isolated=True) as compiled:
        compiled.set_property({"AUTO_BATCH_TIMEOUT": 7})
        testing.crash_next_run(compiled)
        assert crashes(compiled, [A[:1], B[:1]])
        assert compiled.get_property("AUTO_BATCH_TIMEOUT") == 7


def test_a_lost_state_is_reported_once_to_each_request_that_had_one(pool):
    core = ov.Core(isolated=pool, retries=1)
    adder, compiled = core.compile_model(pair(), "CPU"), core.compile_model(accumulator(), "CPU")
    first, second, reset, unused = (compiled.create_infer_request() for _ in range(4))
    assert [each.infer(X4)[0][1] for each in (first, first, second, reset)] == [1, 2, 1, 1]
    assert len(pool.pids) == 1
    compiled.query_state()[0].state = ov.Tensor(X4)
    testing.crash_next_run(compiled)
    assert crashes(first.infer, X4)  # and it is not repeated, whatever `retries` says
    for run in (second.infer, compiled):
        with pytest.raises(RuntimeError, match="state was lost"):
            run(X4)
    reset.reset_state()
    assert [each.infer(X4)[0][1] for each in (first, second, reset, unused)] == [1] * 4
    assert adder([A, B])[0].sum() == 21
    pool.close()
    with pytest.raises(safeort.ClosedError):
        first.infer(X4)


@pytest.mark.slow
def test_a_worker_that_is_killed_under_a_queue(pool):
    compiled = ov.Core(isolated=pool).compile_model(products(), "CPU")
    queue = ov.AsyncInferQueue(compiled, 1)
    queue.start_async(np.eye(1500, dtype="f"))
    assert not queue[0].wait_for(500)
    kill(until(lambda: pool.pids)[0])
    assert crashes(queue.wait_all)
    queue.start_async(np.eye(2, dtype="f"))
    queue.wait_all()
    assert queue[0].results[0].tolist() == [[1, 0], [0, 1]]


@pytest.mark.slow
def test_a_request_keeps_its_state_among_several_workers():
    with safeort.WorkerPool(2) as pool:
        compiled = ov.compile_model(accumulator(), "CPU", isolated=pool)
        queue = ov.AsyncInferQueue(compiled, 3)
        for _ in range(30):
            queue.start_async(X4)
        queue.wait_all()
        assert sum(request.results[0][1] for request in queue) == 30
