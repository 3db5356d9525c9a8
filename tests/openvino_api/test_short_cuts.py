"""Tensors that a program keeps, and writes to later, are read when OpenVINO would read them."""

import numpy as np
import openvino
import openvino.opset13 as ops
import pytest

import safeort.openvino
from safeort._workers.host.lane import Lane

from support import script
from support.openvino_models import A, B, pair

ONES = np.ones(4, np.float32)


def counter():
    x, big = (
        ops.parameter([4], np.float32, name="x"),
        ops.parameter([-1, -1], np.float32, name="big"),
    )
    total = ops.add(ops.read_value(ops.constant(0 * ONES), "sum", np.float32, [4]), x)
    results = [ops.result(total), ops.result(ops.matmul(big, big, False, False))]
    return openvino.Model(results, [ops.assign(total, "sum")], [x, big])


def feed(size=1):
    return {"x": ONES, "big": np.ones((size, size), np.float32)}


def test_isolated_requests_share_a_prepared_call(shared_pool, monkeypatch):
    messages, exchange = [], Lane.exchange
    raw = openvino.Core().compile_model(pair(), "CPU")
    with safeort.openvino.compile_model(pair(), "CPU", isolated=shared_pool) as compiled:
        monkeypatch.setattr(Lane, "exchange", lambda *a: messages.append(1) or exchange(*a))
        requests = [compiled.create_infer_request() for _ in range(8)]
        for k, request in enumerate(requests):
            request.infer([A * k, B])
        assert len(messages) == 2  # a call is kept once its shapes repeat
        for k, request in enumerate(requests):
            assert request.results[0].tolist() == raw([A * k, B])[0].tolist()
        for _ in range(2):  # a shape that was refused is not remembered as a good one
            with pytest.raises(safeort.InvalidInputError, match="invalid dimensions"):
                request.infer([A.T, B.T])


def test_a_batch_of_tensors_is_read_by_each_run(isolated):
    x = ops.parameter([2, 3], np.float32)
    x.set_layout(openvino.Layout("NC"))

    def play(core):
        request = core.compile_model(
            openvino.Model([ops.negative(x)], [x]), "CPU"
        ).create_infer_request()
        rows, seen = [openvino.Tensor(np.zeros((1, 3), np.float32)) for _ in range(2)], []
        request.set_input_tensors(rows)
        for k in range(4):
            rows[k % 2].data[:] = k + 1
            seen.append(request.infer()[0].tolist())
        with pytest.raises(RuntimeError, match="get_tensor shall not be used together"):
            request.get_input_tensor()
        return seen

    assert play(safeort.openvino.Core(isolated=isolated)) == play(openvino.Core())


def test_what_is_written_into_a_state_reaches_the_next_run(isolated):
    def play(core):
        compiled, seen = core.compile_model(counter(), "CPU"), []
        request = compiled.create_infer_request()
        for owner, run in (request, request.infer), (compiled, compiled):
            run(feed())
            owner.query_state()[0].state.data[:] = 10
            seen += [run(feed())[0][0], owner.query_state()[0].state.data[0], run(feed())[0][0]]
        return seen

    assert (
        play(safeort.openvino.Core(isolated=isolated)) == play(openvino.Core()) == [11, 11, 12] * 2
    )


def test_a_states_tensor_follows_assignments_and_resets(isolated):
    def play(core):
        request = core.compile_model(counter(), "CPU").create_infer_request()
        request.infer(feed())
        (variable,) = request.query_state()
        tensor = variable.state
        variable.state = openvino.Tensor(5 * ONES)
        seen = [tensor.data[0]]
        tensor.data[:] = 7
        seen.append(request.infer(feed())[0][0])
        request.reset_state()
        variable.state.data[:] = 7
        return [*seen, request.infer(feed())[0][0]]

    assert play(safeort.openvino.Core(isolated=isolated)) == play(openvino.Core())


def test_cancelling_one_request_leaves_anothers_state_alone():
    events = []
    core = safeort.openvino.Core(isolated=True, on_event=events.append)
    with core.compile_model(counter(), "CPU") as compiled:
        chat, other = compiled.create_infer_request(), compiled.create_infer_request()
        chat.infer(feed())
        other.start_async(feed(4000))
        assert not other.wait_for(100)
        other.cancel()
        with pytest.raises(RuntimeError, match="canceled"):
            other.wait()
        assert chat.infer(feed())[0][0] == 2
    assert [event.kind for event in events] == ["loaded", "closed"]


@pytest.mark.skipif("sys.platform != 'linux'")
def test_a_model_in_memory_needs_no_temp_folder(tmp_path):
    (tmp_path / "left-0123456789abcdef.json").write_text("{}")
    code = """
        import tempfile
        os.environ["TMPDIR"] = tempfile.tempdir = os.devnull + "/nowhere"
        for isolated in (False, True):
            core = safeort.openvino.Core(isolated=isolated)
            assert core.compile_model(core.read_model(add(1)), "CPU")(X)[0][0] == 1
        """
    script(code, env={"SAFEORT_CACHE_DIR": tmp_path})
