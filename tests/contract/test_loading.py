import functools
import gzip
import io
import pickle
import tarfile
import zipfile

import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidProtobuf, NoSuchFile

import safeort
from safeort import DeadlineError, ModelLoadError, UnsupportedError

from support import posix_only
from support.models import FEED, WEIGHTED_FEED, X, add, model, proto, save_external, save_ir

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90000000\n"
PAGE = b"\n<!DOCTYPE html><html><body>Sign in</body></html>"


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, add(1))
    return buffer.getvalue()


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return buffer.getvalue()


BAD_FILES = {
    "is empty": b"",
    "cut off": add(1)[:40],
    "Git LFS pointer": LFS,
    "web page": PAGE,
    "zip archive": zipped("model.onnx"),
    "gzip archive": gzip.compress(add(1)),
    "tar archive": tarred(),
    "is a PyTorch checkpoint": zipped("archive/data.pkl"),
    "such as a PyTorch checkpoint": pickle.dumps({"weight": 1}, 2),
    "neither an ONNX model": b"hello, world",
}


def refusal(load, source, *words):
    with pytest.raises(ModelLoadError) as caught:
        load(source)
    assert all(word in str(caught.value) for word in words), caught.value
    return caught.value


def test_a_bad_file_is_named_with_its_cause(load, isolated, tmp_path):
    """Hazard 22."""
    path = tmp_path / "my {0} %s mödel.onnx"
    assert isinstance(refusal(load, path, path.name, "does not exist"), NoSuchFile)
    for cause, content in list(BAD_FILES.items())[2 * isolated :][: 1 if isolated else None]:
        path.write_bytes(content)
        error = refusal(load, str(path), path.name, cause)
        assert isinstance(error, InvalidProtobuf if content else Fail)
        refusal(load, content, "bytes", cause)
    refusal(load, tmp_path, tmp_path.name, "folder", path.name)
    path.write_bytes(model("g (float[N] x) => (float[N] y) {y = Relu(x)}", opset=99))
    assert isinstance(refusal(load, path, path.name, "opset", "newer"), Fail)
    path.write_bytes(model("g (float[N] x) => (float[N] y) {y = Frobnicate(x)}"))
    refusal(load, path, path.name, "Frobnicate")


def test_a_model_cut_anywhere_is_refused(make):
    whole = proto("g (float[N] x) => (float[N] y) {y = Relu(x)}")
    del whole.opset_import[1]
    for length in range(1, whole.ByteSize()):
        refusal(make, whole.SerializeToString()[:length], "cut off")


@pytest.mark.parametrize("save", [save_external, save_ir])
def test_bad_weights_are_named_with_their_cause(make, device, tmp_path, save):
    load = functools.partial(make, device="openvino:CPU" if save is save_ir else device)
    path = tmp_path / ("m.xml" if save is save_ir else "m.onnx")
    weights = save(path, 1)
    whole = weights.read_bytes()
    cases = [(whole[:100], "cut off"), (b"", "cut off"), (LFS, "Git LFS"), (PAGE * 200, "web page")]
    for content, cause in cases:
        weights.write_bytes(content)
        refusal(load, path, path.name, weights.name, cause)
    weights.unlink()
    refusal(load, path, weights.name, "missing")


def test_weights_outside_the_models_folder_are_refused(make, tmp_path):
    save_external(tmp_path / "m.onnx", 1)
    escaped = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    escaped.graph.initializer[0].external_data[0].value = "../m.onnx.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/m.onnx").write_bytes(escaped.SerializeToString())
    refusal(make, tmp_path / "inner/m.onnx", "outside its own folder")


def test_weights_of_subgraphs_and_constants_are_found(load, tmp_path):
    source = proto("""g (float[4] x, bool c) => (float[4] y) {
        k = Constant <value = float[4] {1, 1, 1, 1}> ()
        y = If(c) <then_branch = a () => (float[4] p) <float[4] v = {2, 2, 2, 2}>
                       {s = Add(x, v) p = Add(s, k)},
                   else_branch = b () => (float[4] q) {q = Neg(x)}> }""")
    nodes = source.graph.node
    for tensor in (nodes[0].attribute[0].t, nodes[1].attribute[0].g.initializer[0]):
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    external = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(source, tmp_path / "m.onnx", location="w", **external)
    session = load(tmp_path / "m.onnx")
    (tmp_path / "w").unlink()
    assert session.run(None, {"x": X, "c": True})[0].tolist() == [3, 4, 5, 6]


@posix_only
def test_weights_are_found_through_symlinks(make, tmp_path):
    for folder in ("v1", "hub"):
        (tmp_path / folder).mkdir()
    weights = save_external(tmp_path / "v1/m.onnx", 4)
    (tmp_path / "current.onnx").symlink_to("v1/m.onnx")
    assert make(tmp_path / "current.onnx").run(None, WEIGHTED_FEED)[0][0] == 4
    (tmp_path / "hub/m.onnx").symlink_to(tmp_path / "v1/m.onnx")
    (tmp_path / "hub" / weights.name).symlink_to(weights.rename(tmp_path / "blob"))
    assert make(tmp_path / "hub/m.onnx").run(None, WEIGHTED_FEED)[0][0] == 4


def test_ir_runs_on_openvino_by_default(make, isolated, tmp_path):
    save_ir(tmp_path / "m.xml", 2)
    session = make((tmp_path / "m.xml").rename(tmp_path / "m.XML"), isolated=isolated)
    assert (session.device, list(session.input_names)) == ("openvino:CPU", ["x", "i"])
    assert session.run(["y"], WEIGHTED_FEED)[0][0] == 2


def test_the_ort_format_is_onnxruntimes_alone(make, isolated, tmp_path):
    with safeort.SessionOptions() as options:
        options.optimized_model_filepath = tmp_path / "m.ort"
        options.graph_optimization_level = safeort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        make(add(3), options, isolated=isolated)
    assert make(tmp_path / "m.ort", isolated=isolated).run(None, FEED)[0][0] == 3
    with pytest.raises(UnsupportedError, match=r"\.ort"):
        make(tmp_path / "m.ort", device="openvino:CPU", isolated=isolated)


def test_openvino_is_not_given_the_strings_that_corrupt_its_heap(make):
    with pytest.raises(ModelLoadError, match="strings"):
        make(model("g (string[N] x) => (string[N] y) {y = Identity(x)}"), device="openvino:CPU")


def test_a_late_or_cancelled_load_fails(load):
    with pytest.raises(DeadlineError, match="load_timeout"):
        load(add(1), load_timeout=1e-4)
    with safeort.SessionOptions() as options, pytest.raises(ModelLoadError, match="cancelled"):
        options.set_load_cancellation_flag(True)
        load(add(1), options)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"isolate": True}, TypeError, "Did you mean 'isolated'"),
        ({"isolated": "false"}, TypeError, "True or False"),
        ({"device": "cpu", "providers": ["CPUExecutionProvider"]}, TypeError, "not both"),
        ({"device": "opnvino:gpu"}, ValueError, "Did you mean 'openvino:GPU'"),
        ({"device": []}, ValueError, "names"),
        ({"timeout": -1}, ValueError, "more than 0"),
        ({"timeout": float("nan")}, ValueError, "more than 0"),
        ({"timeout": "2"}, TypeError, "seconds"),
        ({"workers": 0, "isolated": True}, ValueError, "from 1"),
        ({"workers": 2}, UnsupportedError, "isolated=True"),
        ({"sess_options": ["CPUExecutionProvider"]}, TypeError, "providers="),
        ({"providers": ["a"], "provider_options": [{}, {}]}, ValueError, "as long as"),
        ({"env": "prod"}, TypeError, "Environment"),
        ({"on_event": 1}, TypeError, "callable"),
    ],
)
def test_a_bad_argument_is_refused_at_once(keywords, error, words):
    with pytest.raises(error, match=words):
        safeort.InferenceSession(add(1), **keywords)


def test_raw_options_are_accepted_and_left_as_they_were(make, tmp_path, monkeypatch):
    threads, construct = [], onnxruntime.InferenceSession.__init__

    def noted(self, *arguments, **keywords):
        construct(self, *arguments, **keywords)
        threads.append(self.get_session_options().intra_op_num_threads)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", noted)
    raw = onnxruntime.SessionOptions()
    raw.intra_op_num_threads = 1
    raw.add_free_dimension_override_by_name("N", 4)
    save_external(tmp_path / "m.onnx", 2)
    session = make(tmp_path / "m.onnx", raw)
    raw.intra_op_num_threads = 3
    session.set_providers(["CPUExecutionProvider"])
    assert (threads, raw.intra_op_num_threads) == ([1, 1], 3)
    assert session.get_inputs()[0].shape == [4]
    assert session.run(None, WEIGHTED_FEED)[0][0] == 2


def test_options_reach_openvino(make, monkeypatch):
    import openvino

    compiled, compile_model = [], openvino.Core.compile_model

    def noted(*arguments, **keywords):
        compiled.append(compile_model(*arguments, **keywords))
        return compiled[-1]

    monkeypatch.setattr(openvino.Core, "compile_model", noted)
    with safeort.SessionOptions() as options:
        options.intra_op_num_threads = 1
        options.add_session_config_entry("openvino.PERF_COUNT", "YES")
        options.add_session_config_entry("openvino.GPU.NO_SUCH_PROPERTY", "1")
        make(add(1), options, device="openvino:CPU")
        get = compiled[-1].get_property
        assert (get("INFERENCE_NUM_THREADS"), get("PERF_COUNT")) == (1, "YES")
        assert "ACCURACY" in str(get("EXECUTION_MODE_HINT"))
        options.enable_profiling = True
        with pytest.raises(UnsupportedError, match="enable_profiling"):
            make(add(1), options, device="openvino:CPU")
