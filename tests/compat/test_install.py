import json

import numpy as np
import pytest

import safeort
from safeort._cli import main

from support import python, script, source
from support.models import TWO_INPUTS


def test_install_makes_onnxruntimes_classes_ours_and_uninstall_undoes_it(isolated, tmp_path):
    done = script(
        """
        import abc, copy, gc, pickle, warnings
        warnings.simplefilter("error")
        import onnxruntime as ort
        before = dict(vars(ort))
        raw = [ort.InferenceSession]
        safeort.install(isolated=not ISOLATED)
        safeort.install(isolated=ISOLATED, timeout=60)

        options, run_options = ort.SessionOptions(), ort.RunOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_free_dimension_override_by_name("N", 4)
        options.add_session_config_entry("session.disable_prepacking", "1")
        run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        value = ort.OrtValue.ortvalue_from_numpy(X)
        class Subclass(ort.InferenceSession, abc.ABC):
            pass
        for cls in (Subclass, raw[0]):
            session = cls(add(1), copy.copy(options), providers=["CPUExecutionProvider"])
            assert isinstance(session, ort.InferenceSession)
            assert session.get_inputs()[0].shape == [4]
            assert session.run(None, {"x": value}, run_options)[0][0] == 1
            assert session.run_with_ort_values(None, {"x": value})[0].numpy()[0] == 1
            binding = ort.IOBinding(session)
            binding.bind_ortvalue_input("x", value), binding.bind_output("y")
            session.run_with_iobinding(binding)
            assert isinstance(binding.get_outputs()[0], ort.OrtValue)
            run_options.terminate = True
            with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail):
                session.run(None, FEED, run_options)
            run_options.terminate = False
        del cls
        session = ort.InferenceSession(add(2), options.move())
        assert isinstance(session, safeort.InferenceSession)
        assert len(session.worker_pids) == ISOLATED
        assert type(pickle.loads(pickle.dumps(session))) is safeort.InferenceSession
        assert ort.ModelCompiler(session.get_session_options(), add(1)).compile_to_bytes()
        with pytest.warns(UserWarning, match="ignores"):
            ort.InferenceSession(add(1), provider_options=[], device_id=0)
        assert isinstance(session.get_inputs()[0], ort.NodeArg)
        with pytest.raises(TypeError, match="isolated"):
            ort.InferenceSession(add(1), isolate=True)

        safeort.uninstall(), safeort.uninstall()
        assert all(getattr(ort, name) is value for name, value in before.items())
        assert session.run(None, FEED)[0][0] == 2
        del session, binding, options, run_options
        gc.collect()
        """,
        ISOLATED=isolated,
        cwd=tmp_path,
    )
    assert "Warning" not in done.stderr


def test_quantization_works_after_install(tmp_path):
    script(
        """
        safeort.install()
        import onnx, onnxruntime
        from onnxruntime.quantization import CalibrationDataReader, quantize_static
        onnx.save(proto('''g (float[1, 2] x) => (float[1, 2] y)
            <float[2, 2] w = {1, 0, 0, 1}> {y = MatMul(x, w)}'''), "m.onnx")
        feeds = [{"x": X[None, :2]}]
        class Reader(CalibrationDataReader):
            def get_next(self):
                return feeds.pop() if feeds else None
        quantize_static("m.onnx", "q.onnx", Reader())
        (y,) = onnxruntime.InferenceSession("q.onnx").run(None, {"x": X[None, :2]})
        assert np.allclose(y, [[0, 1]], atol=0.02)
        """,
        cwd=tmp_path,
    )


def test_install_overrides_providers_and_warns_of_earlier_imports():
    script("""
        from onnxruntime import InferenceSession
        with pytest.raises(TypeError, match="Did you mean 'device'"):
            safeort.install(devise="cpu")
        with pytest.warns(UserWarning, match="'__main__'"):
            safeort.install(device="openvino:CPU")
        import onnxruntime
        session = onnxruntime.InferenceSession(add(1), None, ["CUDAExecutionProvider"], [{}])
        session.set_providers(["CPUExecutionProvider"])
        assert session.device == "openvino:CPU"
        """)


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
def test_exec_keeps_arguments_and_exit_code(tmp_path, program):
    code = """
        import onnxruntime, neighbour
        session = onnxruntime.InferenceSession(add(1))
        print(__name__, sys.argv[1:], len(session.worker_pids), session.device)
        import pickle
        class Mine:
            pass
        threading.Timer(0.1, lambda: pickle.dumps(Mine)).start()  # `__main__` must still be ours
        assert os.path.isabs(__file__)
        sys.exit(5)
        """
    (tmp_path / "app.py").write_text(source(code))
    (tmp_path / "neighbour.py").touch()
    arguments = ["--device", "a b", "-m", "--", "--help"]
    done = python("-m", "safeort", "exec", "--isolated", *program, *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (5, f"__main__ {arguments} 1 cpu\n"), done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)
    (tmp_path / "m.onnx").write_bytes(TWO_INPUTS)

    def cli(*arguments):
        try:
            code = main(arguments)
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return cli


def test_run_prints_or_saves(cli):
    code, out, _ = cli("run", "m.onnx", "--shape", "image=2x3")
    assert code == 0 and "tensor(float) [N, 3]" in out and "y: float32 [2, 3]" in out
    np.save("ids é.npy", np.array([21]))
    arguments = ["--isolated", "--device", "OpenVINO:cpu,cpu", "--input", "ids=ids é.npy"]
    code, out, _ = cli("run", "m.onnx", *arguments, "-o", "out.npz")
    with np.load("out.npz") as saved:
        assert (code, saved["twice"].tolist()) == (0, [42]) and "on openvino:CPU" in out


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "COMMAND"),
        (["run", "absent.onnx"], 1, "does not exist"),
        (["run", "m.onnx", "--device", "gpu"], 2, "Unknown device"),
        (["run", "m.onnx", "--input", "idz=m.onnx"], 2, "Did you mean 'ids'"),
        (["run", "m.onnx", "--input", "ids=m.onnx"], 2, "numpy.save"),
        (["run", "m.onnx", "--input", "ids"], 2, "'='"),
        (["run", "m.onnx", "--shape", "image=5"], 1, "rank"),
        (["run", "m.onnx", "--shape", "image=-1,a"], 2, "shape"),
        (["run", "m.onnx", "-o", "no/folder.npz"], 2, "written"),
        (["doctor", "--timeout", "0"], 2, "positive"),
        (["exec"], 2, "script"),
        (["exec", "absent.py"], 2, "does not exist"),
    ],
)
def test_a_users_mistake_is_a_message_and_an_exit_code(cli, arguments, code, words):
    got, _, err = cli(*arguments)
    assert got == code and words in err


def test_version_and_bench(cli):
    assert cli("--version")[:2] == (0, f"safeort {safeort.__version__}\n")
    code, out, _ = cli("bench", "m.onnx", "--seconds", "0.01")
    assert code == 0 and all(f"\n{name} " in out for name in ("raw", "in-process", "isolated"))


def test_doctor_notices_wheels_that_overwrote_each_other(cli, tmp_path, monkeypatch):
    assert cli("doctor")[0] == 0
    code, out, _ = cli("doctor", "--refresh", "--timeout", "0.001")
    assert code == 1 and "could not be tried" in out
    (tmp_path / "onnxruntime_gpu-1.24.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.24.dist-info/METADATA").write_text(
        "Name: onnxruntime-gpu\nVersion: 1.24\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    code, out, _ = cli("doctor", "--json")
    assert code == 1 and "pip uninstall" in json.loads(out)["problems"][0]
