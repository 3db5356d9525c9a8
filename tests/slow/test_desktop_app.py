"""The desktop example, used through its own window, on a GPU that fails."""

import os
import shutil
import subprocess
import textwrap

import pytest

from support import script

# A scene is a generator, which yields each condition that it waits for while the window runs.
DRIVER = """
sys.path.insert(0, str(ROOT / "docs/examples"))
import desktop_app
from support import gpu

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
        condition, deadline = next(steps, None), time.monotonic() + 80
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


@pytest.fixture
def play(gpu):
    pytest.importorskip("tkinter")
    if not (shutil.which("Xvfb") or os.environ.get("CI")):
        pytest.skip("needs Xvfb")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            env = {"DISPLAY": f":{int(server.stdout.readline())}"}
            yield lambda scene: script(textwrap.dedent(scene) + DRIVER, env=env)
        finally:
            server.terminate()


def test_it_carries_on_through_a_crash_a_lost_device_and_a_wrong_one(play):
    done = play("""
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
            print(shown("why"))

            gpu.mend()
            window.retry.invoke()
            yield on("webgpu")

            gpu.fail("wrong")
            yield lambda: "wrong results" in shown("why")
            yield on("cpu")
            print(shown("why"))
            yield lambda: shown("result") == "The text is marked in green."
            assert engine.session.stats().failures == 0
        """)
    assert "Traceback" not in done.stderr


def test_the_user_changes_model_and_quits_in_the_middle_of_loads(play):
    done = play("""
        def scene():
            window.choices["Read text"].invoke()
            yield reads()
            assert engine.session.generation == 1

            window.choices["Find text"].invoke()
            yield lambda: shown("status") == "Loading “Find text”…"
            window.choices["Read text"].invoke()
            yield lambda: shown("status") == "“Read text” is ready."
            yield reads()

            gpu.fail("hang")
            yield gpu.struck
            window.choices["Find text"].invoke()
            yield lambda: shown("status") == "Loading “Find text”…"
        """)
    assert "Traceback" not in done.stderr
