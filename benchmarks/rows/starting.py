"""Starting and recovering, beside a new process that loads the same model."""

import contextlib
import pickle
import subprocess
import time
from statistics import median

import numpy as np
import psutil

import safeort

import harness
import networks
import report
from measure import Contender, Turns, require_equal
from rows import row
from support.models import weighted

COLD = """
import pickle, sys, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
pickle.dump(session.run(None, pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""

LAUNCH = """
import sys, time, warnings, onnxruntime, safeort
warnings.simplefilter("ignore")
start = time.perf_counter()
with safeort.InferenceSession(sys.argv[1], device=sys.argv[2].split(",")):
    print(time.perf_counter() - start)
"""

LOAD = """
import sys, time, numpy, onnxruntime, psutil, safeort
path, mode = sys.argv[1:]
me = psutil.Process()
family = lambda: [me, *me.children(recursive=True)]
resident = lambda: sum(each.memory_info().rss for each in family())
cpu = lambda: sum(sum(each.cpu_times()[:4]) for each in family())
memory, used, start = resident(), cpu(), time.perf_counter()
if mode == "Raw":
    session = onnxruntime.InferenceSession(path)
else:
    session = safeort.InferenceSession(path, isolated=mode == "Isolated")
(y,) = session.run(None, {"x": numpy.ones(4, "f"), "i": numpy.array([0])})
print(time.perf_counter() - start, cpu() - used, resident() - memory, y.sum())
"""


def numbers(code, *arguments):
    return list(map(float, subprocess.check_output(harness.python(code, *arguments)).split()))


def start_cold(stack, path, feed):
    """A new process and its first answer. The process ends with the stack."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen(harness.python(COLD, path), **pipes))
    pickle.dump(feed, process.stdin)
    process.stdin.flush()
    return process, pickle.load(process.stdout)


@row("recovery-minilm", 14, "MiniLM", networks.minilm)
@row("recovery-tiny", 10, "Relu", networks.relu)
def recovery(budget, title, network):
    path, feed = network()
    answers = []

    def cold(stack):
        def finish():
            stack.close()
            return answers.pop()

        stack = stack.enter_context(contextlib.ExitStack())
        return Contender(lambda: answers.append(start_cold(stack, path, feed)[1]), tuple, finish)

    def crashing(fresh):
        def opener(stack):
            stack, sessions = stack.enter_context(contextlib.ExitStack()), []

            def prepare():
                if fresh or not sessions:
                    stack.close()
                    session = safeort.InferenceSession(path, isolated=True, retries=1)
                    sessions[:] = [stack.enter_context(session)]
                    session.run(None, feed)
                safeort.testing.crash_next_run(sessions[0])

            return Contender(
                lambda: answers.append(sessions[0].run(None, feed)), prepare, answers.pop
            )

        return opener

    openers = {
        "Raw": cold,
        "Isolated, the first crash": crashing(fresh=True),
        "Isolated, a later crash": crashing(fresh=False),
    }
    title = f"{title}, from a crash to the next answer, beside a cold start"
    budget.compare(title, openers, Turns(calls=1, gap=0.4), tries=1)


@row("worker-memory", 0)
def worker_memory(budget):
    lines = []
    for name, (path, feed) in {"Relu": networks.relu(), "MiniLM": networks.minilm()}.items():
        with contextlib.ExitStack() as stack:
            cold, _ = start_cold(stack, path, feed)
            session = stack.enter_context(safeort.InferenceSession(path, isolated=True))
            session.run(None, feed)
            sizes = session.stats().worker_memory, psutil.Process(cold.pid).memory_info().rss
        lines.append([name, *map(report.megabytes, sizes)])
    report.table("Resident memory", ["", "A worker", "A raw process"], lines)


@row("import", 10)
def importing(budget):
    """Whole processes. safeort imports most of itself on first use, so that is shown too."""

    def process(code):
        def run():
            subprocess.check_call(harness.python(code))

        return lambda _: Contender(run, tuple, lambda: [np.zeros(1)])

    openers = {
        "Raw": process("import numpy"),
        "`import numpy, safeort`": process("import numpy, safeort"),
        "And `safeort.InferenceSession`": process(
            "import numpy; from safeort import InferenceSession"
        ),
    }
    budget.compare("Importing, where Raw is `import numpy`", openers, Turns(calls=1), tries=1)


@row("verdict", 4)
def cached_verdict(budget):
    path, _ = networks.relu()

    def cost():
        return numbers(LAUNCH, path, "openvino:GPU,cpu")[0] - numbers(LAUNCH, path, "cpu")[0]

    cost()  # fills the cache
    line = [
        "Skipping a device by its cached verdict",
        report.duration(median(cost() for _ in budget.rounds())),
    ]
    report.table("Added to a launch", ["", "Median"], [line])


@row("deadline", 3)
def deadline(budget):
    (path, feed), late = networks.relu(), []
    with safeort.InferenceSession(path, isolated=True) as session:
        for _ in budget.rounds():
            session.run(None, feed)
            safeort.testing.hang_next_run(session)
            start = time.perf_counter()
            try:
                session.run(None, feed, timeout=0.1)
            except safeort.DeadlineError:
                late.append(time.perf_counter() - start - 0.1)
    line = ["`DeadlineError` from a hung worker", report.duration(max(late)), len(late)]
    report.table("Deadlines", ["", "At most this late", "Tries"], [line])


@row("load-1gb", 0, 250_000_000)
@row("load-100mb", 4, 25_000_000)
def load(budget, size):
    path = harness.folder() / "large.onnx"
    path.write_bytes(weighted(1, size).SerializeToString())
    found = {"Raw": [], "In-process": [], "Isolated": []}
    for _ in budget.rounds():
        for mode, runs in found.items():
            runs.append(numbers(LOAD, path, mode))
        require_equal({mode: runs[-1][-1] for mode, runs in found.items()})
    path.unlink()
    lines = []
    for mode, runs in found.items():
        took, cpu, memory, _ = np.median(runs, axis=0)
        lines.append([mode, report.duration(took), report.duration(cpu), report.megabytes(memory)])
    header = ["", "Time", "CPU time", "Memory gained, with any worker"]
    report.table(f"Loading a {report.megabytes(4 * size)} model in a new process", header, lines)
