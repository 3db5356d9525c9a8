"""The two sides that play a program about values: the raw runtimes, and safeort in one mode.

A program is written once, against the methods that both sides have. Faults happen only to safeort,
and the raw side shows what the program should compute in spite of them.
"""

import contextlib
import time
from dataclasses import dataclass

import numpy as np
import onnxruntime

import safeort
import safeort.testing

from support import Background, gpu
from support.models import FEED, add

MODES = ("inprocess", "isolated", "pool")


@dataclass
class Refused:
    """A SafeOrtError, at a step where that is as right as raw's numbers are."""

    error: Exception


def or_refused(call, *arguments):
    try:
        return call(*arguments)
    except safeort.SafeOrtError as error:
        return Refused(error)


class Raw:
    """Everything is on the CPU here, whichever device the program asks for."""

    OrtValue = onnxruntime.OrtValue
    gpu = "cpu"

    def load(self, source, **_):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    def compile(self, model):
        import openvino

        return openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def empty(self, session, size):
        return np.empty(size, np.float32)

    def disturb(self, fault, session, run):
        pass

    def crash_neighbour_during(self, run, under_way):
        run(False)


class Ours(contextlib.ExitStack):
    """Closes what it has loaded at the end of a `with` block."""

    OrtValue = safeort.OrtValue
    gpu = "webgpu"

    def __init__(self, mode):
        super().__init__()
        self.mode, self.isolated, self.disturbed = mode, mode == "isolated", False
        self.enter_context(safeort.testing.fake_device("cuda"))  # to have one to fall back from
        if mode == "pool":
            self.isolated = self.enter_context(safeort.WorkerPool())
            self.neighbour = self.load(add(1))

    def load(self, source, **keywords):
        options = self.enter_context(safeort.SessionOptions())
        options.intra_op_num_threads = 1
        keywords = {"isolated": self.isolated} | keywords
        return self.enter_context(safeort.InferenceSession(source, options, **keywords))

    def compile(self, model):
        core = safeort.openvino.Core(isolated=self.isolated)
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return self.enter_context(compiled)

    def empty(self, session, size):
        return session.empty(size, "float32")

    def disturb(self, fault, session, run):
        """Make a fault happen between two steps. `run` runs the session, and changes nothing."""
        self.disturbed = True
        if fault == "crash":
            if self.mode == "pool":
                self._crash_neighbour()
            elif self.mode == "isolated":
                _crash(session, run)
            return
        if fault == "driver":
            gpu.fail("lost", once=True)
        else:
            safeort.testing.lose_device(session)
        or_refused(run)

    def crash_neighbour_during(self, run, under_way):
        """`run(slowly)` must last long enough for the crash to interrupt it, if asked to."""
        if self.mode != "pool":
            return run(False)
        self.disturbed = True
        call = Background(run, True)
        # A worker that computes on a copy shows no sign of progress, so don't wait long for one.
        deadline = time.monotonic() + 0.15
        while not under_way() and time.monotonic() < deadline:
            time.sleep(0.001)
        self._crash_neighbour()
        call.result()

    def _crash_neighbour(self):
        _crash(self.neighbour, lambda: self.neighbour.run(None, FEED))


def _crash(session, run):
    safeort.testing.crash_next_run(session)
    with contextlib.suppress(safeort.WorkerCrashedError):
        run()
        raise AssertionError("the worker did not crash")
