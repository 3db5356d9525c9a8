"""`safeort exec`: its settings, and the children of its program."""

import multiprocessing

import pytest

from support import python
from support.models import add


@pytest.fixture
def execute(tmp_path):
    def execute(code, *options, arguments=()):
        (tmp_path / "m.onnx").write_bytes(add(1))
        (tmp_path / "app.py").write_text(code)
        return python("-m", "safeort", "exec", *options, "app.py", *arguments, cwd=tmp_path)

    return execute


FAMILY = """
import multiprocessing, sys
from onnxruntime import InferenceSession  # so installing must come before the child imports this

def describe(method, depth):
    if depth:
        context = multiprocessing.get_context(method)
        child = context.Process(target=describe, args=("spawn", depth - 1))
        child.start()
        child.join()
        sys.exit(child.exitcode)
    with InferenceSession("m.onnx") as session:
        print(len(session.worker_pids), session.run(None, {"x": [1.0]})[0][0])

if __name__ == "__main__":
    describe(sys.argv[1], int(sys.argv[2]))
"""


@pytest.mark.parametrize(
    ("method", "depth"),
    [("spawn", 1), ("forkserver", 1), pytest.param("forkserver", 2, marks=pytest.mark.slow)],
)
def test_children_and_their_children_are_covered(execute, method, depth):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"there is no {method} here")
    done = execute(FAMILY, "--pool" if depth == 2 else "--isolated", arguments=(method, depth))
    assert (done.returncode, done.stdout, done.stderr) == (0, "1 2.0\n", "")


def test_workers_and_retries(execute):
    code = """if True:
        import onnxruntime, safeort.testing
        session = onnxruntime.InferenceSession("m.onnx")
        print(len(session.worker_pids))
        safeort.testing.crash_next_run(session)
        print(session.run(None, {"x": [1.0]})[0][0])
        """
    done = execute(code, "--workers", "2", "--retries", "1")
    assert done.stdout.split() == ["2", "2.0"], done.stderr


@pytest.mark.slow
def test_a_pool_and_its_settings(execute, tmp_path):
    (tmp_path / "hooks.py").write_text(
        "import os\ndef start():\n"
        "    open(f'{os.getpid()}.txt', 'wb').write(os.environ['NOTE'].encode())"
    )
    code = """if True:
        import multiprocessing, onnxruntime, pathlib, psutil
        def describe():
            first, second = (onnxruntime.InferenceSession("m.onnx") for _ in range(2))
            assert set(first.worker_pids) == set(second.worker_pids)
            for pid in first.worker_pids:
                lowered = psutil.Process(pid).nice() != psutil.Process().nice()
                print(pathlib.Path(f"{pid}.txt").read_text("utf-8"), lowered, flush=True)
        if __name__ == "__main__":
            describe()
            child = multiprocessing.get_context("spawn").Process(target=describe)
            child.start()
            child.join()
        """
    note = 'it\'s "é" = %s {0}'
    settings = ["--workers=2", "--priority=LOW", "--max-memory=1.5gb", "--dump-dir=dumps"]
    done = execute(code, *settings, f"--variable=NOTE={note}", "--initializer=hooks:start")
    assert (done.stdout.splitlines(), done.stderr) == ([f"{note} True"] * 4, "")


def test_auto_starts_in_process(execute):
    code = "import onnxruntime as o; print(o.InferenceSession('m.onnx').worker_pids)"
    assert execute(code, "--isolated=auto").stdout == "()\n"


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (["--workers=0"], 2, "from 1 to"),
        (["--max-memory=lots"], 2, "such as 500M"),
        (["--isolated=auto", "--pool"], 2, "can't be combined"),
        (["--initializer=no_such_module:start"], 2, "no_such_module"),
    ],
)
def test_a_wrong_setting_stops_it_before_the_program_runs(execute, options, code, words):
    done = execute("print('ran')", *options)
    assert (done.returncode, done.stdout) == (code, "") and words in done.stderr
    assert "Traceback" not in done.stderr


def test_a_folder_runs_as_with_python(tmp_path):
    (tmp_path / "__main__.py").write_text(
        "import sys; print(__name__, __file__, sys.argv, sys.path[:2])"
    )
    done = python("-m", "safeort", "exec", tmp_path, "--isolated", "auto")
    assert (done.returncode, done.stdout) == (0, python(tmp_path, "--isolated", "auto").stdout)


def test_it_warns_once_of_a_library_that_embeds_a_runtime(execute, tmp_path):
    (tmp_path / "sherpa_onnx.py").touch()
    (tmp_path / "openvino_genai.py").touch()
    done = execute(
        "import importlib.util, sys\nassert importlib.util.find_spec('openvino_genai')\n"
        "import sherpa_onnx\ndel sys.modules['sherpa_onnx']\nimport sherpa_onnx"
    )
    assert done.returncode == 0 and done.stderr.count("Warning") == 1, done.stderr
    assert "app.py:3" in done.stderr and "import_module('sherpa_onnx')" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "keep", "times"), [("--isolated", 0, 1), ("--isolated", 1, 0), ("--pool", 0, 0)]
)
def test_it_suggests_a_pool_once_for_short_lived_sessions(execute, option, keep, times):
    code = "import onnxruntime as o\nkept = []\nfor _ in range(14):\n"
    done = execute(code + f"    kept += [o.InferenceSession('m.onnx')] * {keep}", option)
    assert done.returncode == 0 and done.stderr.count("exec --pool") == times, done.stderr


def test_the_keywords_that_choose_a_device_reach_the_program(tmp_path):
    (tmp_path / "app.py").write_text(
        "import onnxruntime, warnings; from support.wrong_models import ON_OPENVINO\n"
        "model, feed = ON_OPENVINO['a product overflows 32 bits']\n"
        "session = onnxruntime.InferenceSession(model)\n"
        "session.run(None, feed)\n"
        "print(*(report.status for report in session.devices()))"
    )
    flags = (
        "--device",
        "openvino:CPU,cpu",
        "--verify",
        "--choose",
        "First",
        "--start-on",
        "openvino:cpu",
    )
    done = python("-m", "safeort", "exec", *flags, "app.py", cwd=tmp_path)
    assert done.stdout == "wrong usable\n", done.stderr
