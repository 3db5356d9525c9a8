"""A provider that compiles models, on Qualcomm's real plugin, whose x86 backend needs no NPU."""

import importlib.util

import pytest

from support import script

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("onnxruntime_qnn") is None, reason="needs onnxruntime-qnn"
)

QNN = """
        import copy, glob, onnx, onnxruntime, onnxruntime_qnn as qnn, pathlib
        from onnx import numpy_helper
        safeort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        devices = [d for d in safeort.get_ep_devices() if d.ep_name == qnn.EP_NAME]

        def load(source, library=safeort, options_from=None, **entries):
            options = (options_from or library).SessionOptions()
            for key, value in entries.items():
                options.add_session_config_entry(f"ep.context_{key}", value)
            options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path()})
            keywords = {"isolated": isolated} if library is safeort else {}
            session = library.InferenceSession(source, options, **keywords)
            assert session.get_providers()[0] == qnn.EP_NAME
            return session

        def save(path, k, **external):
            made = proto("g (float[1, 32] x) => (float[1, 32] y) {y = MatMul(x, w)}")
            made.graph.initializer.append(numpy_helper.from_array(k * np.eye(32, dtype="f"), "w"))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            onnx.save(made, path, **external)
            return path
"""


def test_the_identity_follows_the_content(isolated, tmp_path):
    code = """
        def identity(k, n):
            load(save("d/m.onnx", k), enable="1", file_path=f"{n}.onnx").close()
            return onnx.load(f"{n}.onnx").graph.node[0].name

        first, retrained, again = (identity(k, n) for n, k in enumerate((1, 2, 1)))
        assert first == again != retrained
        """
    # A load gets another identity while a second process stages the same model in the same folder.
    script(QNN + code, cwd=tmp_path, env={"TMPDIR": tmp_path}, isolated=isolated)


def test_contexts_are_written_and_found_where_raw_puts_them(isolated, tmp_path):
    code = """
        external = {"save_as_external_data": True, "location": "w.bin"}
        load(save("raw/m.v1.onnx", 1, **external), onnxruntime, enable="1")
        session = load(save("ours/m.v1.onnx", 1, **external), enable="1")
        assert sorted(os.listdir("ours")) == sorted(os.listdir("raw"))
        copy.copy(session).close()  # a reload, which must not trip over what the first load wrote
        with pytest.raises(safeort.ModelLoadError, match="exist"):
            load("ours/m.v1.onnx", enable="1")  # as on raw
        if not isolated:
            copy.copy(load(save("mixed/m.onnx", 1), options_from=onnxruntime, enable="1"))
            assert os.path.exists("mixed/m_ctx.onnx")

        path = "ours/m.v1_ctx.onnx"
        sessions = [load(path), load(pathlib.Path(path).read_bytes(), file_path=path)]
        for file in glob.glob("ours/*"):
            os.remove(file)
        for session in sessions:
            with copy.copy(session) as twin:
                assert twin.get_providers()[0] == qnn.EP_NAME
        """
    script(QNN + code, cwd=tmp_path, isolated=isolated)
