"""Where `safeort.openvino` does better than OpenVINO, and what it adds."""

import gc
import pickle
import threading

import numpy as np
import openvino
import pytest

import safeort
import safeort.openvino as ov
from safeort._runtimes.openvino import tensors

from support import Background, linux_only, models, posix_only, script, until
from support.openvino_models import X4, A, B, Negate, accumulator, doubled, pair, products, shifted


def refused(kind, words, call, *arguments, **keywords):
    with pytest.raises(kind, match=words) as caught:
        call(*arguments, **keywords)
    assert isinstance(caught.value, RuntimeError)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)


@pytest.mark.parametrize("one_request", [False, True])
def test_threads_that_share_a_compiled_model_get_their_own_results(core, one_request):
    compiled = core.compile_model(shifted(1), "CPU")
    if one_request:
        compiled._infer_request = compiled.create_infer_request()

    def work(k):
        x = np.full(4096, k, np.float32)
        kept = [compiled(x, share_outputs=True)[0] for _ in range(100)]
        return all((y == k + 1).all() for y in kept)

    assert all(thread.result() for thread in [Background(work, k) for k in range(4)])


def test_inputs_that_openvino_would_get_wrong(core):
    compiled = core.compile_model(pair(), "CPU")
    request = compiled.create_infer_request()
    request.infer()  # a warm-up, whose zeros are not kept as inputs
    request.set_tensor("a", ov.Tensor(A))
    refused(safeort.InvalidInputError, "'b'.* missing", request.infer)
    compiled([A, B])
    refused(safeort.InvalidInputError, "'a', 'b'.* missing", compiled, None)
    for run in (compiled, request.infer, request.start_async):
        request.infer([A, B])
        refused(safeort.InvalidInputError, "'b'.* missing", run, {"a": A})
        refused(safeort.InvalidInputError, "Did you mean 'a'", run, {"A": A, "b": B})
    assert request.infer()[0].tolist() == (A + B).tolist()
    kept = request.infer([A.astype(">f4"), A], share_outputs=True)[0]
    request.infer([B, B])
    assert kept.tolist() == (A * 2).tolist()

    integers = core.compile_model(doubled(np.int64), "CPU")
    assert integers([1.0, 2.0])[0].tolist() == [1, 2, 1, 2]
    refused(safeort.InvalidInputError, "'x'.* 1.9", integers, [1.9])
    refused(safeort.InvalidInputError, "32 bits", integers, np.array([2**40]))


def test_a_tensor_that_was_passed_is_left_alone(core):
    request, tensor = core.compile_model(doubled(), "CPU").create_infer_request(), ov.Tensor(X4)
    request.infer(tensor)
    assert request.infer(X4 + 1)[0][0] == 1 and tensor.data.tolist() == X4.tolist()


def test_a_core_keeps_openvinos_precision_and_a_session_asks_for_all_of_it(core, make):
    raw, ours = (each.compile_model(products(1), "CPU") for each in (openvino.Core(), core))
    for name in ("INFERENCE_PRECISION_HINT", "EXECUTION_MODE_HINT"):
        assert ours.get_property(name) == raw.get_property(name)
    x = np.eye(64, dtype="f") * 1.001  # which bfloat16 would round to 1
    assert make(products(1)).run(None, {"x": x})[0][0, 0] == pytest.approx(1.002001)


@pytest.mark.parametrize("name", ["u1", "u3", "u6"])
def test_types_that_the_cpu_takes_no_input_of_can_be_carried(name):
    tensor = ov.Tensor(getattr(ov.Type, name), [16])
    tensor.data[:] = np.arange(tensor.data.size) * 17 + 1
    twin = tensors.copy_of(tensors.read(tensor))
    assert (twin.element_type, twin.data.tolist()) == (tensor.element_type, tensor.data.tolist())


def test_messages_speak_of_this_api(core):
    def message(call, *arguments):
        with pytest.raises(safeort.SafeOrtError) as caught:
            call(*arguments)
        return str(caught.value)

    for shape in ([], [3], [2, 2]):
        x = ov.opset13.parameter(shape, np.int64, name="x")
        compiled = core.compile_model(ov.Model([ov.opset13.abs(x)], [x]), "CPU")
        text = message(compiled, np.arange(4))
        assert "'x'" in text and "ONNX" not in text
    assert message(compiled, np.full((2, 2), 2**40)).endswith("into that range.")
    assert "model in memory" in message(core.compile_model, pair(), "CPU", {"NOTHING": 1})


def test_a_worker_says_where_an_operation_written_in_python_runs(shared_pool):
    x = ov.opset13.parameter([4], np.float32, name="x")
    model = ov.Model([Negate([x]).output(0)], [x])
    refused(
        safeort.ModelLoadError,
        "isolated=False",
        ov.compile_model,
        model,
        "CPU",
        isolated=shared_pool,
    )


def test_a_callbacks_error_keeps_its_class():
    with ov.compile_model(doubled(), "CPU") as compiled:
        request = compiled.create_infer_request()
        request.set_callback(lambda _: 1 / 0, None)
        request.start_async(X4)
        refused(ZeroDivisionError, "by zero", request.wait)


def test_handles_are_checked(core):
    compiled = core.compile_model(accumulator(), "CPU")
    with compiled.create_infer_request() as request:
        (state,) = request.query_state()
        tensor = request.get_input_tensor()
    refused(safeort.ClosedError, "InferRequest was closed at .*test_hazards", request.infer, X4)
    refused(safeort.ClosedError, "InferRequest", state.reset)
    assert tensor.data.tolist() == [0] * 4

    request, queue = compiled.create_infer_request(), ov.AsyncInferQueue(compiled, 2)
    heir = compiled.move()
    refused(safeort.MovedError, "CompiledModel was moved", compiled, X4)
    assert request.get_compiled_model() is heir and "openvino:CPU" in repr(heir)
    seen = []
    queue.set_callback(lambda request, _: seen.append(request.results[0][1]))
    queue.start_async(X4)
    heir.close()
    assert until(lambda: seen) == [1]
    for run in (heir, request.infer, request.start_async, queue.start_async):
        refused(safeort.ClosedError, "CompiledModel was closed", run, X4)
    with pytest.raises(TypeError, match="safeort's Core"):
        ov.AsyncInferQueue(openvino.Core().compile_model(pair(), "CPU"))


@pytest.mark.filterwarnings("error::ResourceWarning")
def test_what_is_running_needs_no_other_reference(isolated):
    done, events = threading.Event(), []
    compiled = ov.compile_model(pair(), "CPU", isolated=isolated, on_event=events.append)
    queue = ov.AsyncInferQueue(compiled)
    queue.set_callback(lambda request, _: request.results[0].sum() == 21 and done.set())
    queue.start_async([A + 0, B + 0], share_inputs=True)
    del compiled, queue
    assert done.wait(60)
    until(lambda: gc.collect() >= 0 and events[-1].kind == "closed")


def test_a_model_that_holds_its_own_request_is_freed():
    events = []
    compiled = ov.compile_model(pair(), "CPU", on_event=events.append)
    compiled._infer_request = compiled.create_infer_request()
    del compiled
    until(lambda: gc.collect() >= 0 and events[-1].kind == "closed")


def test_a_bad_wait_is_refused_in_milliseconds(core):
    request = core.compile_model(products(), "CPU").create_infer_request()
    request.start_async(np.eye(2, dtype="f"))
    refused(safeort.InvalidInputError, "0 or more milliseconds", request.wait_for, -1)
    with pytest.raises(TypeError, match="milliseconds"):
        request.wait_for("soon")
    assert request.wait_for(np.int64(60_000))


def test_a_queue_that_raises_an_earlier_error_starts_nothing(core):
    seen = []
    queue = ov.AsyncInferQueue(core.compile_model(products(), "CPU"), 1)
    queue.set_callback(lambda _, number: seen.append(1 / number))
    queue.start_async(np.eye(2, dtype="f"), 0)
    with pytest.raises(ZeroDivisionError):
        queue.start_async(np.eye(2, dtype="f"), 1)
    queue.start_async(np.eye(2, dtype="f"), 2)
    queue.wait_all()
    assert seen == [0.5]


@pytest.mark.parametrize("method", ["wait_all", "is_ready", "get_idle_request_id"])
def test_a_queue_raises_an_error_once(method):
    with ov.compile_model(doubled(), "CPU") as compiled:
        queue = ov.AsyncInferQueue(compiled, 1)
        queue.set_callback(lambda *_: 1 / 0)
        queue.start_async(X4)
        queue[0].wait()
        with pytest.raises(ZeroDivisionError):
            getattr(queue, method)()
        getattr(queue, method)()


def test_a_busy_request_refuses_and_can_be_cancelled(core):
    compiled = core.compile_model(products(), "CPU")
    request, other = compiled.create_infer_request(), compiled.create_infer_request()
    other.reset_state()
    request.start_async(np.eye(1500, dtype="f"))
    assert not request.wait_for(50)
    assert other.query_state() == []
    for call in (request.infer, request.start_async, request.get_output_tensor):
        refused(safeort.OwnershipError, "busy", call)
    request.cancel()
    refused(safeort.InferenceError, "canceled", request.wait)
    assert request.infer(np.eye(2, dtype="f"))[0].tolist() == [[1, 0], [0, 1]]


@pytest.mark.slow
def test_a_timeout(isolated):
    with ov.Core(isolated=isolated, timeout=1).compile_model(products(), "CPU") as compiled:
        refused(safeort.DeadlineError, "timeout=1", compiled, np.eye(1500, dtype="f"))


def test_files_are_checked_and_may_change_afterwards(core, tmp_path):
    path = tmp_path / "modèle 1.xml"
    openvino.save_model(shifted(1), path, compress_to_fp16=False)
    read, compiled = core.read_model(path), core.compile_model(bytes(path), "cpu")
    path.with_suffix(".bin").write_text("version https://git-lfs.github.com/spec/v1" * 400)
    for each in (compiled, core.compile_model(read, "CPU")):
        assert (each(np.zeros(4096, "f"))[0] == 1).all()
    refused(safeort.ModelLoadError, "Git LFS", core.read_model, path)
    refused(safeort.ModelLoadError, "Git LFS", core.compile_model, path, "CPU")
    (tmp_path / "cut.onnx").write_bytes(models.add(1)[:-9])
    refused(safeort.ModelLoadError, "cut off", core.read_model, tmp_path / "cut.onnx")


def test_a_damaged_cache_entry_is_compiled_again(tmp_path):
    core, model = ov.Core(), shifted(1)
    core.set_property({"CACHE_DIR": tmp_path})
    for cached in (False, True):
        with core.compile_model(model, "CPU") as compiled:
            assert compiled.get_property("LOADED_FROM_CACHE") == cached
    (entry,) = tmp_path.rglob("*.blob")
    entry.chmod(0o600)
    entry.write_bytes(entry.read_bytes().replace(np.float32(1).tobytes(), bytes(4)))
    with core.compile_model(model, "CPU") as compiled:
        assert (compiled(np.zeros(4096, "f"))[0] == 1).all()


def test_what_is_unsupported_says_so():
    core = ov.Core()
    refused(safeort.UnsupportedError, "remote", core.get_default_context, "GPU")
    refused(safeort.UnsupportedError, "plugins", core.register_plugin, "lib.so", "TPU")
    refused(safeort.UnsupportedError, "worker", ov.Core(isolated=True).add_extension, Negate)
    with pytest.raises(TypeError, match="Did you mean 'isolated'"):
        ov.Core(isolate=True)


def test_an_operation_written_in_python_runs_in_process():
    x = ov.opset13.parameter([4], np.float32, name="x")
    model = ov.Model([Negate([x]).output(0)], [x])
    with ov.compile_model(model, "CPU") as compiled, safeort.InferenceSession(model) as session:
        assert compiled(X4)[0].tolist() == session.run(None, {"x": X4})[0].tolist() == list(-X4)


def test_a_session_takes_a_model(make, isolated, tmp_path):
    feed = {"x": np.zeros(4096, "f")}
    session = make(shifted(1), isolated=isolated)
    assert (session.device, session.run(["y"], feed)[0][0]) == ("openvino:CPU", 1)
    session.swap(shifted(2), copy_model=False, same_signature=True)
    with pickle.loads(pickle.dumps(session)) as twin:
        assert session.run(None, feed)[0][0] == twin.run(None, feed)[0][0] == 2


@linux_only
def test_a_session_copies_the_weights_that_a_model_has_mapped(make, tmp_path):
    openvino.save_model(shifted(1), tmp_path / "m.xml", compress_to_fp16=False)
    session = make(openvino.Core().read_model(tmp_path / "m.xml"))
    with open(tmp_path / "m.bin", "r+b") as file:
        file.write(bytes(4 * 4096))
    assert session.run(None, {"x": np.zeros(4096, "f")})[0][0] == 1


@linux_only
def test_a_model_in_memory_reaches_a_worker_without_being_written(monkeypatch):
    import os

    targets, serialize = [], openvino.serialize

    def watched(model, *paths):
        targets.extend(map(os.path.realpath, paths))
        serialize(model, *paths)

    monkeypatch.setattr(openvino, "serialize", watched)
    ov.compile_model(pair(), "CPU").close()
    assert not targets
    ov.compile_model(pair(), "CPU", isolated=True).close()
    assert len(targets) == 2 and all(target.startswith("/memfd:") for target in targets)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_string_output_gives_a_session_no_warning(make):
    session = make(doubled(ov.Type.string))
    assert session.run(None, {"x": np.array(["a"], object)})[0].tolist() == ["a", "a"]
    assert session.run(None, {"x": np.array([b"\xff"])})[0].tolist() == ["\ufffd"] * 2


@pytest.mark.slow
def test_exit_with_runs_in_flight(isolated):
    done = script(
        """
        import safeort.openvino as ov
        from support.openvino_models import products
        compiled = ov.Core(isolated=ISOLATED).compile_model(products(), "CPU")
        queue, big = ov.AsyncInferQueue(compiled, 2), np.eye(1500, dtype="f")
        queue.start_async(big), queue.start_async(big)
        threading.Thread(target=compiled, args=[big], daemon=True).start()
        time.sleep(0.2)
        """,
        ISOLATED=isolated,
    )
    assert done.stderr == ""


@posix_only
@pytest.mark.slow
def test_a_forked_child_runs_closes_and_exits(isolated):
    script(
        """
        import safeort.openvino as ov
        from support.openvino_models import *
        core = ov.Core(isolated=ISOLATED)
        config = {"PERFORMANCE_HINT": "THROUGHPUT"}
        every = [core.compile_model(pair(), device, config) for device in ("CPU", "AUTO:CPU")]
        queues = [ov.AsyncInferQueue(compiled, 2) for compiled in every]
        def work():
            for queue in queues:
                queue.start_async([A, B]), queue.start_async([A, B])
                queue.wait_all()
                assert queue[0].results[0].sum() == 21
        work()
        time.sleep(0.3)
        if not (child := os.fork()):
            signal.alarm(60)
            work()
            assert core.compile_model(pair(), "CPU")([A, B])[0].sum() == 21
            every[0].close()
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        work()
        """,
        ISOLATED=isolated,
    )


def test_an_input_that_was_not_shared_is_not_kept(core):
    compiled, x = core.compile_model(doubled(), "CPU"), X4.copy()
    first = compiled(x, share_inputs=False)[0].tolist()
    x[:] = 9
    assert compiled._infer_request.infer()[0].tolist() == first
