"""MiniLM under load: without a pause, from many threads, and while it is swapped."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import contenders
import networks
import report
from measure import Turns, digest, require_equal
from rows import row


@row("sustained", 120)
def sustained(budget):
    path, feed = networks.minilm()
    openers = contenders.sessions(path, contenders.running(feed), contenders.WITH_NOISE)
    title = "MiniLM, back to back for 2 s, off the main thread"
    budget.compare(title, openers, Turns(2, threads=1), tries=7)


@row("threads", 20)
def threads(budget):
    """Each thread calls without a pause, so a ratio of means is the inverse of one of rates."""
    path, feed = networks.minilm()
    with contextlib.ExitStack() as stack:
        names = (*contenders.MODES, "Isolated, `workers=2`")
        loaded = {name: contenders.load(stack, path, name) for name in names}
        openers = contenders.reusing(loaded, contenders.running(feed))
        for count in (1, 2, 4, 8):
            title = f"MiniLM, from {count} thread{'s' * (count > 1)}"
            budget.part(4).compare(title, openers, Turns(0.3, threads=count), tries=1)


@row("swapping", 4)
def swapping(budget):
    path, feed = networks.minilm()
    expected = digest(contenders.load(None, path, "Raw").run(None, feed))

    def timed_run(session):
        start = time.perf_counter()
        outputs = session.run(None, feed)
        took = time.perf_counter() - start
        require_equal({"Raw": expected, "safeort": digest(outputs)})
        return took

    lines = []
    for name in ("In-process", "Isolated"):
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as swapper:
            session, busy = contenders.load(stack, path, name), []
            calm = [timed_run(session) for _ in budget.part(2).rounds()]
            for swap in [swapper.submit(session.swap, path) for _ in range(10)]:
                while not swap.done():
                    busy.append(timed_run(session))
                swap.result()
        figures = np.percentile(calm, 99), np.percentile(busy, 99), max(busy)
        lines.append([name, *map(report.duration, figures)])
    header = ["", "p99 without swaps", "p99 with", "Worst"]
    report.table("MiniLM's latency during ten swaps, back to back", header, lines)
