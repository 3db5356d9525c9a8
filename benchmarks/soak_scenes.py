"""What soak.py sends its requests to, and what it does to them meanwhile."""

import collections
import contextlib
import importlib.util
import itertools
import os
import random
import signal
import time
import warnings

import numpy as np

import safeort

import harness
from support import gpu, until
from support.models import DIVIDE, FATAL_DIVISION, FINE_DIVISION, SLOW, SLOW_FEED, tagged

CALLERS = 4
STALL = 120  # seconds without progress that count as a hang
FATAL_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT)
STRIDE = 1_000_000  # between the tags of different sessions, which keeps float32 exact


@contextlib.contextmanager
def must_raise(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"There was no {kind.__name__}")


class Scene:
    """Sessions whose answers give away which session, and which generation, made them."""

    steady_threads = True  # whether the host must end with no more threads than it began with
    spare_descriptors = 0
    kinds = 1  # of fault
    sizes = (*[4] * 30, 3000, 40_000)  # of requests
    interrupts = 0.1  # the chance of a Ctrl-C after each swap or fault

    def __init__(self, options):
        self.options = options
        self.random = random.Random(options.seed)
        self.counts = collections.Counter()
        self.finished = [0] * CALLERS  # requests, whatever came of them
        self.runs = [0] * CALLERS  # requests that were answered rightly
        self.sessions = []
        self.stop = False

    @staticmethod
    def obstacle(options):
        """Why the scene can't be run here, if it can't."""

    def add(self, **keywords):
        model = tagged(len(self.sessions) * STRIDE + 1)
        self.sessions.append(safeort.InferenceSession(model, **keywords))

    def request(self, rng, caller):
        number = rng.randrange(len(self.sessions))
        session = self.sessions[number]
        x = np.full(rng.choice(self.sizes), rng.randrange(1000), np.float32)
        x[-1] += 1  # `verify` is lenient with a constant input
        oldest = session.generation
        try:
            y, z = session.run(None, {"x": x}, timeout=self.timeout(session))
        except (safeort.WorkerCrashedError, safeort.DeadlineError) as error:
            if not self.excuses(session, error):
                error.add_note(f"It was a bystander's call, on {session.device}.")
                raise
            self.counts[type(error).__name__] += 1
        else:
            k = y[0] - x[0]  # a model adds and subtracts its tag
            assert oldest <= k - number * STRIDE <= session.generation, (
                f"Session {number}, from generation {oldest}, gave {y[:2]} for {x[:2]}"
            )
            assert np.array_equal(y - k, x) and np.array_equal(z + k, x), "The result is mixed"
            self.runs[caller] += 1
        self.finished[caller] += 1

    def timeout(self, session):
        return None

    def wait_for_callers(self):
        """Until each has finished a request that began after now."""
        for caller, before in enumerate(self.finished.copy()):
            until(lambda c=caller, n=before: self.finished[c] > n + 1 or self.stop, STALL)

    def swap(self, number=None, **keywords):
        number = self.random.randrange(len(self.sessions)) if number is None else number
        session = self.sessions[number]
        session.swap(tagged(number * STRIDE + session.generation + 1), **keywords)

    def signal_a_worker(self, number):
        with contextlib.suppress(IndexError, ProcessLookupError):  # they are all being replaced
            os.kill(self.random.choice(self.sessions[0].worker_pids), number)
            return True
        return False

    def close(self):
        for session in self.sessions:
            session.close()


class OneSession(Scene):
    """Two workers that are killed and frozen from outside, so any call may fail."""

    def __init__(self, options):
        super().__init__(options)
        self.steady_threads = options.device == "cpu"
        self.interrupts = 1 if options.in_process else self.interrupts
        mode = {} if options.in_process else {"isolated": True, "workers": 2}
        self.add(device=options.device, **mode)

    def timeout(self, session):
        return 1

    def excuses(self, session, error):
        return True

    def fault(self):
        if self.random.random() < 0.06 and self.signal_a_worker(signal.SIGSTOP):
            self.counts["freezes"] += 1
        return self.signal_a_worker(self.random.choice(FATAL_SIGNALS))

    def renew(self):
        """Leave a full set of fresh workers, so that one footprint is like the next."""
        self.swap()


class SharedPool(Scene):
    """Sessions with no retries, in one pool. Each fault says which calls it may fail."""

    spare_descriptors = 8  # a worker has a channel for each of the loads that met in it by chance

    def __init__(self, options, size):
        super().__init__(options)
        self.pool = safeort.WorkerPool(size)
        self.blame = []  # one item for each call that may still fail with a crash

    @staticmethod
    def obstacle(options):
        return "pools are isolated" if options.in_process else None

    def excuses(self, session, error):
        with contextlib.suppress(IndexError):
            return isinstance(error, safeort.WorkerCrashedError) and self.blame.pop()
        return False

    @contextlib.contextmanager
    def one_call_may_crash(self):
        self.blame.append(True)
        yield
        self.wait_for_callers()
        self.blame.clear()

    def renew(self):
        time.sleep(1)  # for the spare that follows a load, which the restart then uses up
        self.pool.restart()
        for session in self.sessions:
            session.run(None, {"x": np.zeros(4, np.float32)})

    def close(self):
        self.pool.close()
        assert all(session.closed for session in self.sessions)


class Pool(SharedPool):
    """Models of both runtimes, beside two more that bring their workers down."""

    def __init__(self, options):
        super().__init__(options, size=2)
        self.devices = ["cpu"] + ["openvino:CPU"] * bool(importlib.util.find_spec("openvino"))
        for device in self.devices * 2:
            self.add(device=device, isolated=self.pool)
        self.divider = safeort.InferenceSession(DIVIDE, isolated=self.pool)
        self.slow = safeort.InferenceSession(SLOW, isolated=self.pool)
        faults = [self.kill, self.crash, self.hang, self.overrun]
        faults += [self.bad_swap, self.restart, self.visit]
        self.faults, self.kinds = itertools.cycle(faults), len(faults)

    def fault(self):
        action = next(self.faults)
        action()
        self.counts[action.__name__] += 1
        assert self.divider.run(None, FINE_DIVISION)[0][0] == 2
        return True

    def kill(self):
        """A call that is alone in its worker can't be told from one that crashed it."""
        with self.one_call_may_crash():
            if pids := self.pool.pids:
                os.kill(pid := self.random.choice(pids), self.random.choice(FATAL_SIGNALS))
                until(lambda: pid not in self.pool.pids or self.stop, STALL)

    def crash(self):
        with must_raise(safeort.WorkerCrashedError):
            self.divider.run(None, FATAL_DIVISION)

    def hang(self):
        safeort.testing.hang_next_run(self.divider)
        with must_raise(safeort.DeadlineError):
            self.divider.run(None, FINE_DIVISION, timeout=2)

    def overrun(self):
        with must_raise(safeort.DeadlineError):
            self.slow.run(None, SLOW_FEED, timeout=self.random.uniform(0.001, 0.3))

    def bad_swap(self):
        with must_raise(safeort.SwapError):
            self.divider.swap(DIVIDE, warmup=FATAL_DIVISION)

    def restart(self):
        before = set(self.pool.pids)
        self.pool.restart()
        assert not before & set(self.pool.pids), "restart() left a worker as it was"

    def visit(self):
        device = self.random.choice(self.devices)
        with safeort.InferenceSession(tagged(7), device=device, isolated=self.pool) as session:
            assert session.run(None, {"x": np.ones(1, np.float32)})[0][0] == 8


class Gpu(SharedPool):
    """Two models on a GPU whose driver fails, and one on the CPU that must not notice."""

    DEVICES = ("webgpu", "cpu")
    kinds = len(gpu.FAULTS)

    def __init__(self, options):
        os.environ["SAFEORT_CACHE_DIR"] = str(harness.folder() / "cache")  # for its verdicts
        os.environ["GPU_FAULT_FILE"] = str(harness.folder() / "fault")
        self.log = harness.folder() / "log"
        os.environ["GPU_FAULT_LOG"] = str(self.log)
        warnings.simplefilter("ignore", safeort.FallbackWarning)
        super().__init__(options, size=1)
        for device in (self.DEVICES, self.DEVICES, "cpu"):
            self.add(device=device, isolated=self.pool)
        assert self.sessions[0].device == "webgpu", "The WebGPU provider doesn't load"
        self.faults, self.hanging = itertools.cycle(gpu.FAULTS), False

    @staticmethod
    def obstacle(options):
        return SharedPool.obstacle(options) or gpu.obstacle()

    def timeout(self, session):
        return None if session is self.sessions[-1] else 10

    def excuses(self, session, error):
        if session is self.sessions[-1]:
            return False
        if isinstance(error, safeort.DeadlineError):
            return self.hanging  # the device's other calls wait behind the one that hangs
        return super().excuses(session, error)

    def fault(self):
        how = next(self.faults)
        self.hanging = how == "hang"
        self.log.write_text("")
        with self.one_call_may_crash():
            if how in ("hang", "lost", "memory"):
                self.blame.clear()
            gpu.fail(how, once=True)
            if how in ("memory", "free"):
                self.allocate_and_free()
            until(lambda: gpu.struck() or self.stop, STALL)
        self.hanging = False
        self.counts[how] += 1
        for number in (0, 1):
            if self.sessions[number].device != "webgpu":
                self.counts["fallbacks"] += 1
                safeort.devices(refresh=True)
                self.swap(number, device=self.DEVICES)
                assert self.sessions[number].device == "webgpu", "A mended GPU isn't used again"
        return True

    def allocate_and_free(self):
        """The provider keeps small buffers, so the callers alone may never reach the driver."""
        session, x = self.sessions[0], np.ones(9_000_000, np.float32)
        try:
            y, z = session.run(None, {"x": x})
            assert y.min() + z.min() == y.max() + z.max() == 2, "The large result is wrong"
        except safeort.WorkerCrashedError as error:
            if not self.excuses(session, error):
                raise
        if not gpu.struck():
            self.pool.restart()


class Choice(Scene):
    """A verified session that starts on the CPU, on a GPU that goes wrong, slow or missing."""

    RIVAL = 0.008  # seconds that the second device takes, which is slower than the healthy GPU
    steady_threads = False  # the reference comes and goes
    spare_descriptors = 12
    sizes = (*[4] * 30, 3000)
    FAULTS = ("wrong", "slow", "lost", "large")
    kinds = len(FAULTS)

    def __init__(self, options):
        super().__init__(options)
        os.environ["SAFEORT_CACHE_DIR"] = str(harness.folder() / "choices")
        os.environ["GPU_FAULT_FILE"] = str(harness.folder() / "fault")
        warnings.simplefilter("ignore", safeort.FallbackWarning)
        harness.CLEANUP.enter_context(safeort.testing.fake_device("cuda", delay=self.RIVAL))
        self.settings = {"device": ["webgpu", "cuda"], "start_on": "cuda", "choose": "fastest"}
        self.add(isolated=True, verify=True, **self.settings)
        self.faults, self.blank = itertools.cycle(self.FAULTS), False

    obstacle = staticmethod(Gpu.obstacle)

    def excuses(self, session, error):
        return False

    def request(self, rng, caller):
        blank = self.blank
        try:
            super().request(rng, caller)
        except AssertionError:
            if not (blank or self.blank):
                raise
            self.counts["wrong before a spot check"] += 1
            self.finished[caller] += 1

    def wait_for(self, device):
        until(lambda: self.sessions[0].device == device or self.stop, STALL)

    def fault(self):
        how, session = next(self.faults), self.sessions[0]
        self.renew()
        self.wait_for("webgpu")
        self.blank = how == "wrong"
        gpu.fail(how)
        if how == "large":  # which the callers' own requests are not
            y, z = session.run(None, {"x": np.ones(2_000_000, np.float32)})
            assert y.min() + z.min() == y.max() + z.max() == 2, "The large result is wrong"
        self.wait_for("cuda:0")
        gpu.mend()
        self.wait_for_callers()
        self.blank = False
        self.counts[how] += 1
        return True

    def renew(self):
        self.swap(**self.settings)


SCENES = {"session": OneSession, "pool": Pool, "gpu": Gpu, "choice": Choice}
