"""Timing contenders fairly on a machine whose speed drifts, and checking their answers."""

import contextlib
import random
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil

import safeort

SETTLE = 0.06  # seconds for the last contender's threads to stop spinning
MIN_ROUNDS = 2


class Contender(NamedTuple):
    """Only `call` is timed. Each of the others is one more `call`, unless it is given."""

    call: Callable
    before: Callable | None = None  # starts each turn, and so wakes the threads
    after: Callable | None = None  # ends each turn, and returns arrays that must equal raw's


class Turns(NamedTuple):
    """What a contender does in one turn."""

    seconds: float = 0.05
    calls: int = 0  # a fixed number instead, which keeps contenders with a state in step
    threads: int = 0  # new threads that make the calls, instead of the main thread
    gap: float = 0  # a pause after each call. It isn't timed, but the CPU used in it counts


class Figures(NamedTuple):
    mean: float
    median: float
    p99: float
    cpu: float  # of this process and all its descendants, for each call


class Timing(NamedTuple):
    seconds: Figures
    ratios: Figures  # to the first contender
    calls: int
    spread: float = 0  # half the width of the 95% interval of the ratio of means


class WrongResultError(Exception):
    pass


def measure(openers, seconds, turns, tries):
    """Time each opener's contender. An opener takes an ExitStack, for what it must close.

    Each figure is the median of several tries with new sessions, since a session's speed depends
    on where its memory landed. A contender that this safeort doesn't support has None.
    """
    found = {name: [] for name in openers}
    for _ in range(tries):
        with contextlib.ExitStack() as stack:
            contenders = {}
            for name, opener in openers.items():
                with contextlib.suppress(safeort.UnsupportedError):
                    contenders[name] = opener(stack)
            for name, timing in _interleave(contenders, seconds / tries, turns).items():
                found[name].append(timing)
    return {name: _typical(timings) if timings else None for name, timings in found.items()}


def _typical(timings):
    seconds, ratios, calls, spreads = zip(*timings, strict=True)
    # Tries differ by more than their rounds do, so the spread is the larger of the two.
    between = 2 * np.std([each.mean for each in ratios], ddof=len(ratios) > 1)
    spread = max(between, np.median(spreads)) / len(ratios) ** 0.5
    typical = (Figures(*np.median(each, 0)) for each in (seconds, ratios))
    return Timing(*typical, sum(calls), spread)


def _interleave(contenders, seconds, turns):
    names, end = list(contenders), time.perf_counter() + seconds
    rounds, cpu = {name: [] for name in names}, dict.fromkeys(names, 0)
    for each in contenders.values():  # warming up
        _turn(each, turns._replace(calls=min(turns.calls or 2, 2), gap=0), settle=0)
    while len(rounds[names[0]]) < MIN_ROUNDS or time.perf_counter() < end:
        answers = {}
        for name in random.sample(names, len(names)):
            samples, used, answers[name] = _turn(contenders[name], turns, SETTLE)
            rounds[name].append(np.array(samples))
            cpu[name] += used
        require_equal(answers)
    return {name: _timing(rounds, cpu, name, names[0]) for name in names}


def _timing(rounds, cpu, name, first):
    def figures(of):
        every = np.concatenate(rounds[of])
        return Figures(every.mean(), *np.percentile(every, [50, 99]), cpu[of] / len(every))

    ours, base = figures(name), figures(first)
    pairs = zip(rounds[name], rounds[first], strict=True)
    ratios = Figures(*np.divide(ours, base))
    ratios = ratios._replace(median=median(np.median(a) / np.median(b) for a, b in pairs))
    by_round = [a.mean() / b.mean() for a, b in zip(rounds[name], rounds[first], strict=True)]
    spread = 2 * np.std(by_round, ddof=1) / len(by_round) ** 0.5
    return Timing(ours, ratios, sum(map(len, rounds[name])), spread)


def _turn(contender, turns, settle):
    call = contender.call
    time.sleep(settle)
    (contender.before or call)()
    # The host's clock is read innermost, so that reading the others' is not counted.
    others, host = _cpu_of_descendants(), time.process_time()
    if turns.threads:
        with ThreadPoolExecutor(turns.threads) as callers:
            jobs = [callers.submit(_repeat, call, turns) for _ in range(turns.threads)]
        samples = [sample for job in jobs for sample in job.result()]
    else:
        samples = _repeat(call, turns)
    used = time.process_time() - host + _cpu_of_descendants() - others
    return samples, used, digest((contender.after or call)())


def _repeat(call, turns):
    clock, samples, gap = time.perf_counter, [], turns.gap
    least, end = turns.calls or 2, 0 if turns.calls else clock() + turns.seconds
    while len(samples) < least or clock() < end:
        start = clock()
        call()
        samples.append(clock() - start)
        if gap:
            time.sleep(gap)
    return samples


def _cpu_of_descendants():
    """CPU seconds, those of processes that have ended included."""
    me, total = psutil.Process(), 0
    for process in me.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    times = me.cpu_times()
    return total + times.children_user + times.children_system


def digest(arrays):
    assert len(arrays), "there is nothing to compare"
    return [(a.dtype, a.shape, zlib.crc32(np.ascontiguousarray(a))) for a in arrays]


def require_equal(answers):
    """Each contender's answer must be raw's, bit for bit."""
    if wrong := [name for name, answer in answers.items() if answer != answers["Raw"]]:
        raise WrongResultError(f"The result differs from raw's: {', '.join(wrong)}")
