"""Refuse a wrong GPU and survive a crash, on any machine and with nothing to download.

Both failures are rehearsed. The GPU is a fake that spoils the CPU's answers, and the crash is a
real invalid memory access in the worker process.
"""

import textwrap
import warnings

import numpy as np
from onnxruntime.datasets import get_example

import safeort
from safeort import testing

model = get_example("sigmoid.onnx")  # a tiny model that ships with onnxruntime
feed = {"x": np.linspace(-3, 3, 60, dtype=np.float32).reshape(3, 4, 5)}
warnings.simplefilter("ignore", safeort.FallbackWarning)  # the table below says the same

print("Rehearsing one GPU that gives wrong answers, and one that is slow.\n")
with testing.fake_device("cuda:0", wrong=True), testing.fake_device("cuda:1", delay=0.02):
    session = safeort.InferenceSession(
        model,
        device=["cuda:0", "cuda:1", "cpu"],
        verify=True,
        choose="fastest",
        isolated=True,
        warmup=feed,
    )

with session:
    for report in session.devices():
        latency = f"{1000 * report.latency:.2f} ms" if report.latency else ""
        row = f"{report.name:8}{report.status:8}{latency:>9}  "
        print(row + f"\n{'':27}".join(textwrap.wrap(report.reason, 70)))
    print("\nanswer:", session.run(None, feed)[0][0, 0], "on", session.device)

    print("\nRehearsing a driver that crashes.\n")
    testing.crash_next_run(session)
    try:
        session.run(None, feed)
    except safeort.WorkerCrashedError as error:
        print("the worker died of", error.reason, "and this program did not")
    print("answer:", session.run(None, feed)[0][0, 0], "from a new worker")
