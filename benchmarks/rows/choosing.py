"""What `verify`, `choose` and `start_on` cost."""

import os
from statistics import median

import numpy as np

import safeort

import contenders
import harness
import networks
import report
from measure import Turns
from rows import row
from rows.starting import numbers
from support import gpu
from support.models import shaders

FIRST_ANSWER = """
import ast, os, sys, time, numpy, safeort
start = time.perf_counter()
session = safeort.InferenceSession(sys.argv[1], **ast.literal_eval(sys.argv[2]))
session.run(None, {"x": numpy.arange(4, dtype="f")})
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""


@row("verify", 300)
def verify(budget):
    """Each turn is longer than the time between spot checks, so that it pays for its own."""
    path, feed = networks.minilm()

    def opener(**settings):
        def open_one(stack):
            stack.enter_context(safeort.testing.fake_device("cuda"))
            session = safeort.InferenceSession(path, device="cuda", **settings)
            return contenders.running(feed)(stack.enter_context(session))

        return open_one

    openers = {"Raw": opener(), "Raw again": opener(), "Verified": opener(verify=True)}
    title = "MiniLM on a fake device, back to back; Raw is without `verify`"
    budget.compare(title, openers, Turns(4.1), tries=1)


@row("start-on", 14)
def start_on(budget):
    if reason := gpu.obstacle():
        return print(f"\nSkipped start-on, which {reason}")
    os.environ["GPU_FAULT_FILE"] = str(harness.folder() / "fault")
    path = harness.folder() / "shaders.onnx"
    path.write_bytes(shaders(12))
    lines, both = [], {"device": ["webgpu", "cpu"]}
    for mode, isolated in (("In-process", False), ("Isolated", True)):

        def first_answer(settings):
            return numbers(FIRST_ANSWER, path, settings | {"isolated": isolated})[0]  # noqa: B023

        first_answer(both)  # so that the probe's verdict is stored
        gpu.fail("compile")
        pairs = [
            (first_answer({"device": "cpu"}), first_answer(both | {"start_on": "cpu"}))
            for _ in budget.part(2).rounds()
        ]
        without = first_answer(both)
        gpu.mend()
        times = map(report.duration, (*np.median(pairs, axis=0), without))
        lines.append([mode, *times, report.ratio(median(b / a for a, b in pairs))])
    header = ["", '`device="cpu"`', '`start_on="cpu"`', "The GPU at once", "Ratio"]
    report.table("The first answer, with eight seconds of shaders", header, lines)
