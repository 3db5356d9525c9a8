import abc
import contextlib
import copy
import gc
import inspect
import json
import pickle
import types
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest

import safeort
from safeort import UnsupportedError
from safeort._api.onnxruntime.module import FORWARDED

from support import alive
from support.models import FEED, WEIGHTED_FEED, X, add, model, proto, save_external, weighted

DATA = Path(__file__).parents[1] / "data"


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize(
    "name",
    ["InferenceSession", "SessionOptions", "RunOptions", "IOBinding", "OrtValue", "LoraAdapter"],
)
def test_we_have_all_of_the_installed_runtimes_surface(name):
    ours, theirs = getattr(safeort, name), getattr(onnxruntime, name)
    assert public(theirs) - public(ours) == set()
    for method in public(theirs):
        if inspect.isfunction(raw := getattr(theirs, method)):
            renamed = {"np_arr": "data"}  # by onnxruntime itself, after 1.24
            wanted = [renamed.get(name, name) for name in inspect.signature(raw).parameters]
            assert (
                list(inspect.signature(getattr(ours, method)).parameters)[: len(wanted)] == wanted
            )


def test_the_module_has_all_of_its_functions_and_classes():
    offered = {n for n in public(onnxruntime) if callable(getattr(onnxruntime, n))}
    assert offered - FORWARDED - set(safeort.__all__) == set()
    assert safeort.get_version_string() == onnxruntime.get_version_string()
    assert not hasattr(safeort, "no_such_thing")


def test_options_and_enums_start_as_onnxruntimes_do():
    for name in ("SessionOptions", "RunOptions"):
        raw = getattr(onnxruntime, name)()
        with getattr(safeort, name)() as ours:
            for field in public(raw):
                if not callable(value := getattr(raw, field)):
                    assert getattr(ours, field) == value
                    setattr(ours, field, value)
            with pytest.raises(AttributeError, match="Did you mean 'logid'"):
                ours.log_id = "x"
            with pytest.raises(TypeError):
                ours.log_severity_level = "3"
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        members = getattr(onnxruntime, name).__members__
        assert {k: int(v) for k, v in members.items()} == getattr(safeort, name).__members__


def test_the_public_api_is_pinned():
    """A name or argument, once released, must stay: add to tests/data/api.txt, never remove."""

    def spelled(function):
        signature = inspect.signature(function)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return str(signature.replace(parameters=bare, return_annotation=signature.empty))

    lines = []
    for module in (safeort, safeort.openvino, safeort.testing):
        for name in getattr(module, "_OURS", module.__all__):
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            lines.append(full + (spelled(thing) if inspect.isfunction(thing) else ""))
            owners = [c for c in getattr(thing, "__mro__", ()) if "safeort" in c.__module__]
            lines += [f"{full}.{member}" for member in getattr(thing, "__members__", ())]
            members = {
                m for c in owners for m in (*vars(c), *getattr(c, "__dataclass_fields__", ()))
            }
            for member in sorted(members):
                value = inspect.getattr_static(thing, member, None)
                function = getattr(value, "__func__", value)
                is_function = isinstance(function, types.FunctionType)
                ours = not is_function or "safeort" in function.__module__
                if ours and (not member.startswith("_") or member == "__init__"):
                    lines.append(f"{full}.{member}{spelled(function) if is_function else ''}")
    assert sorted(set(lines)) == (DATA / "api.txt").read_text().splitlines()
    assert public(safeort) - set(safeort.__all__) == {"errors", "openvino", "testing"}


def test_initializers_are_copied(make, isolated, tmp_path):
    """Hazard 9."""
    weights = save_external(tmp_path / "m.onnx", 1)
    weights.unlink()

    def temporary(k):
        return safeort.OrtValue.ortvalue_from_numpy(np.full(1024, k, np.float32))

    for source, add_to in (
        (weighted(1).SerializeToString(), lambda o: o.add_initializer("w", temporary(7))),
        (tmp_path / "m.onnx", lambda o: o.add_external_initializers(["w"], [temporary(7)])),
        (
            (tmp_path / "m.onnx").read_bytes(),
            lambda o: o.add_external_initializers_from_files_in_memory(
                [weights.name], [temporary(7).numpy()], [4096]
            ),
        ),
    ):
        with safeort.SessionOptions() as options:
            add_to(options)
            gc.collect()
            litter = [np.full(1024, 99, np.float32) for _ in range(20)]
            session = make(source, options, isolated=isolated)
        assert session.run(None, WEIGHTED_FEED)[0][0] == 7 and litter


def test_overridable_initializers_profiling_and_descriptions(make, isolated, tmp_path):
    source = model("g (float[N] x, float[1] k) => (float[N] y) <float[1] k = {1}> {y = Add(x, k)}")
    with safeort.SessionOptions() as options:
        options.enable_profiling = True
        options.profile_file_prefix = tmp_path / "profile"
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = make(source, options, isolated=isolated, disabled_optimizers=["ConstantFolding"])
    assert [arg.name for arg in session.get_overridable_initializers()] == ["k"]
    assert [session.run(None, FEED | more)[0][0] for more in ({}, {"k": [5]})] == [1, 5]
    assert session.get_profiling_start_time_ns() > 0
    events = json.loads(Path(session.end_profiling()).read_text())
    assert any(event["name"] == "model_run" for event in events)
    (info,) = session.get_output_memory_infos()
    assert info.name == session.get_input_memory_infos()[0].name == "Cpu"
    assert safeort.OrtValue.ortvalue_from_shape_and_type(
        [2], np.int8, memory_info=info
    ).shape() == [2]
    assert len(session.get_input_epdevices()) >= 1 and session.get_tuning_results() == []
    (subgraph,) = session.get_provider_graph_assignment_info()
    assert [node.op_type for node in subgraph.get_nodes()] == ["Add"]
    session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"})
    assert (session._model_path, session._providers) == (None, ["CPUExecutionProvider"])
    assert session._provider_options == {"CPUExecutionProvider": {}}
    with pytest.raises(UnsupportedError, match="get_tuning_results"):
        make(source, device="openvino:CPU", isolated=isolated).get_tuning_results()


def test_lora_adapters(make, isolated, tmp_path):
    source = model("g (float[N] x, float[M] k) => (float[N] y) <float[1] k = {0}> {y = Add(x, k)}")
    exported, k = onnxruntime.AdapterFormat(), np.array([3], np.float32)
    exported.set_parameters({"k": safeort.OrtValue.ortvalue_from_numpy(k)})
    exported.export_adapter(str(tmp_path / "a.onnx_adapter"))
    session, adapter = make(source, isolated=isolated), safeort.LoraAdapter()
    adapter.Load(tmp_path / "a.onnx_adapter")
    (tmp_path / "a.onnx_adapter").unlink()
    with safeort.RunOptions() as options:
        options.add_active_adapter(adapter)
        del adapter
        assert [session.run(None, FEED, o)[0][0] for o in [options] * 4 + [None]] == [3, 3, 3, 3, 0]


def test_custom_op_libraries(make, isolated):
    extensions = pytest.importorskip("onnxruntime_extensions")
    source = proto("g (string[N] x) => (string[N] y) {y = ai.onnx.contrib.StringUpper(x)}")
    source.opset_import.add(domain="ai.onnx.contrib", version=1)
    with safeort.SessionOptions() as options:
        options.register_custom_ops_library(extensions.get_library_path())
        session = make(source.SerializeToString(), options, isolated=isolated)
    assert session.run(None, {"x": ["abc"]})[0].tolist() == ["ABC"]


class Labelled(safeort.InferenceSession, abc.ABC):
    def __init__(self, path, **keywords):
        self.labels = ["cat"]
        super().__init__(path, **keywords)


class PicklesItself(safeort.InferenceSession):
    def __getstate__(self):
        return self._model_path

    def __setstate__(self, path):
        self.__init__(path)


def test_a_session_pickles_and_copies_as_its_recipe(mode, tmp_path):
    weights = save_external(tmp_path / "m.onnx", 5)
    with Labelled(tmp_path / "m.onnx", timeout=60, on_event=lambda event: None, **mode) as session:
        weights.unlink()
        twins = [pickle.loads(pickle.dumps(session, 0)), copy.deepcopy(session)]
        device, pids = session.device, session.worker_pids
    for twin in twins:
        with twin:
            assert twin.run(None, WEIGHTED_FEED)[0][0] == 5
            assert (type(twin), twin.labels, twin.device) == (Labelled, ["cat"], device)
            assert len(set(twin.worker_pids) - set(pids)) == len(pids)
    with pytest.raises(safeort.ClosedError):
        pickle.dumps(session)


def test_a_subclass_may_call_init_from_setstate(tmp_path):
    (tmp_path / "m.onnx").write_bytes(add(1))
    with PicklesItself(tmp_path / "m.onnx") as session, copy.copy(session) as twin:
        with pickle.loads(pickle.dumps(session)) as revived:
            assert revived.run(None, FEED)[0][0] == 1
        twin.__init__(add(2))
        assert (twin.run(None, FEED)[0][0], session.run(None, FEED)[0][0]) == (2, 1)


def test_unpickled_copies_share_one_load_until_one_is_closed(isolate):
    pickled = pickle.dumps(isolate(add(1)))

    def task():
        session = pickle.loads(pickled)
        assert session.run(None, FEED)[0][0] == 1
        return session.worker_pids

    pids = task()
    gc.collect()
    assert task() == pids
    first, second, third = (pickle.loads(pickled) for _ in range(3))
    first.close()
    second.swap(add(2))
    assert (third.run(None, FEED)[0][0], third.worker_pids) == (1, pids)
    second.close(), third.close()
    assert not any(map(alive, pids))


def test_what_version_1_stored_still_opens():
    session, options, error = pickle.loads((DATA / "pickles-v1.bin").read_bytes())
    with session:
        assert session.run(None, WEIGHTED_FEED | {"x": X})[0].tolist() == [5, 6, 7, 8]
        assert (
            session.get_session_options().intra_op_num_threads == options.intra_op_num_threads == 1
        )
    assert isinstance(error, safeort.InvalidInputError) and isinstance(error, ValueError)
    with pytest.raises(UnsupportedError, match="Upgrade safeort"):
        safeort.InferenceSession.__new__(safeort.InferenceSession).__setstate__({"version": 99})


def test_every_error_pickles():
    for name in safeort.errors.__all__:
        error = pickle.loads(pickle.dumps(getattr(safeort, name)("why")))
        assert (type(error), str(error)) == (getattr(safeort, name), "why")


def test_every_class_can_be_mocked_by_its_spec():
    for name in safeort.__all__:
        if isinstance(cls := getattr(safeort, name), type) and not issubclass(cls, Exception):
            mock.create_autospec(cls), mock.Mock(spec=cls)
    session = mock.create_autospec(safeort.InferenceSession)("m.onnx")
    with pytest.raises(TypeError):
        session.run()
    with contextlib.closing(safeort.InferenceSession(add(1))) as real:
        mock.create_autospec(real).run(None, FEED)
