"""The desktop example, used through its own window, on a GPU that fails."""

import os
import shutil
import subprocess
import textwrap

import pytest

from support import python, source

pytestmark = pytest.mark.timeout(420)  # a software GPU compiles for minutes on a busy machine

# A scene is a generator, which yields each condition that it waits for while the window runs.
DRIVER = """
sys.path.insert(0, str(ROOT / "docs/examples"))
import desktop_app
from support import gpu

desktop_app.FRAMES_PER_SECOND = 2  # which leaves the cores to the shader compiler
window = desktop_app.Window(desktop_app.Engine(["webgpu", "cpu"], "first"))
engine, steps, failures = window.engine, scene(), []

def shown(topic):
    return window.labels[topic]["text"]

def on(device):
    return lambda: shown("device") == f"Running on {device}"

def reads():
    window.labels["result"]["text"] = ""
    return lambda: shown("result") in desktop_app.SUBTITLES

def advance(condition, deadline):
    if condition():
        condition, deadline = next(steps, None), time.monotonic() + 240
    if condition is None:
        return window.tk.call(window.protocol("WM_DELETE_WINDOW"))
    assert time.monotonic() < deadline, (steps.gi_frame.f_lineno, list(map(shown, window.labels)))
    window.after(10, advance, condition, deadline)

window.report_callback_exception = lambda _, error, __: (failures.append(error), window.quit())
window.after(0, advance, lambda: True, None)
window.run()
if failures:
    raise failures[0]
until(lambda: not children(), 3)
"""


def play(scene):
    code = source(textwrap.dedent(scene) + DRIVER)
    done = python("-X", "faulthandler", "-W", "error::ResourceWarning", "-c", code, timeout=400)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


@pytest.fixture
def display(monkeypatch):
    pytest.importorskip("tkinter")
    if not (shutil.which("Xvfb") or os.environ.get("CI")):
        pytest.skip("needs Xvfb")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            monkeypatch.setenv("DISPLAY", f":{int(server.stdout.readline())}")
            yield
        finally:
            server.terminate()


def test_it_carries_on_through_a_crash_a_lost_device_and_a_wrong_one(gpu, display):
    play("""
        def scene():
            assert shown("device") == "Starting…"
            yield on("webgpu")
            assert window.retry.instate(["disabled"])

            gpu.fail("segv", once=True)
            yield lambda: engine.session.stats().crashes == 1
            yield on("cpu")
            yield on("webgpu")

            gpu.fail("lost")
            yield lambda: "could not run this model" in shown("why")
            yield on("cpu")

            gpu.mend()
            window.retry.invoke()
            yield on("webgpu")

            gpu.fail("wrong")
            yield lambda: "wrong results" in shown("why")
            yield on("cpu")
            window.labels["result"]["text"] = ""
            yield lambda: shown("result") == "The text is marked in green."

            gpu.mend()
            window.retry.invoke()
            yield on("webgpu")
            assert engine.session.stats().failures == 0
        """)


def test_the_user_changes_model_and_quits_in_the_middle_of_loads(gpu, display):
    play("""
        def scene():
            gpu.fail("hang")  # so that a trial of the GPU is always under way
            window.choices["Read text"].invoke()
            yield reads()
            assert engine.session.generation == 1

            window.choices["Find text"].invoke()
            yield lambda: shown("status") == "Loading “Find text”…"
            window.choices["Read text"].invoke()
            yield lambda: engine.session.generation == 2
            yield reads()
            assert engine.session.generation == 2

            yield gpu.struck
            window.choices["Find text"].invoke()
            yield lambda: shown("status") == "Loading “Find text”…"
        """)


def test_the_user_quits_before_the_first_model_has_loaded(gpu, display):
    play("""
        def scene():
            yield children
            assert engine.session is None
        """)
