"""Real signals at random moments: each one reaches the program, and leaves its handles usable."""

import os

import pytest

from support import python

PROGRAM = """
import random, signal, sys, time
import numpy as np, onnx.parser, safeort, safeort.openvino as ov

text = '<ir_version: 9, opset_import: ["": 18]> g (float[4] x) => (float[4] y) { y = Neg(x) }'
onnx.save(onnx.parser.parse_model(text), "m.onnx")
x, lost = np.ones(4, "f"), []
compiled, session = ov.Core().compile_model("m.onnx", "CPU"), safeort.InferenceSession("m.onnx")
request, queue = compiled.create_infer_request(), ov.AsyncInferQueue(compiled, 2)
step = {
    "infer": lambda: request.infer(x),
    "start_async": lambda: (request.start_async(x), request.wait()),
    "queue": lambda: (queue.start_async(x), queue.wait_all()),
    "drop": lambda: (compiled.create_infer_request(), session.borrow(), session.io_binding()),
}[sys.argv[1]]
step()
sys.unraisablehook = lambda caught: lost.append(caught.exc_value)
signal.signal(signal.SIGALRM, signal.default_int_handler)
end = time.monotonic() + 2
while time.monotonic() < end:
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
        while not lost:
            step()
    except (KeyboardInterrupt, TypeError):  # OpenVINO's bindings can turn one into the other
        pass
    assert not lost, lost
    request.wait(), queue.wait_all(), step()
session.close(5)
"""


@pytest.mark.skipif(os.name == "nt", reason="needs setitimer")
@pytest.mark.parametrize("step", ["infer", "start_async", "queue", "drop"])
@pytest.mark.slow
def test_an_interrupt_is_neither_lost_nor_harmful(step, tmp_path):
    done = python("-W", "ignore::ResourceWarning", "-c", PROGRAM, step, cwd=tmp_path, timeout=60)
    assert done.returncode == 0, done.stderr
