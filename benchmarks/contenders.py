"""The ways to run a model, as openers for `measure`."""

import copy
import functools
import pickle
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import onnxruntime

import safeort

import harness
from measure import Contender

SETTINGS = {
    "Raw": None,
    "Raw again": None,  # which shows the noise
    "In-process": {},
    "Isolated": {"isolated": True},
    "Isolated, `workers=2`": {"isolated": True, "workers": 2},
}
MODES = ("Raw", "In-process", "Isolated")
WITH_NOISE = ("Raw", "Raw again", "In-process", "Isolated")


def load(stack, path, name, **more):
    if SETTINGS[name] is None:
        return onnxruntime.InferenceSession(path)
    return stack.enter_context(safeort.InferenceSession(path, **SETTINGS[name], **more))


def package(session):
    """Where this session's user gets OrtValue from."""
    return safeort if isinstance(session, safeort.InferenceSession) else onnxruntime


def sessions(path, pattern, names=MODES):
    """`pattern` makes a contender of a session. Each try has new sessions."""
    return {name: lambda stack, name=name: pattern(load(stack, path, name)) for name in names}


def reusing(loaded, pattern):
    """The same, for sessions that are open already."""
    return {name: lambda _, each=each: pattern(each) for name, each in loaded.items()}


def running(feed):
    return lambda session: Contender(lambda: session.run(None, feed))


def from_empty(path, feed):
    def opener(stack):
        session = load(stack, path, "Isolated")
        shared = {name: session.empty(array.shape, array.dtype) for name, array in feed.items()}
        for name, array in feed.items():
            shared[name][...] = array
        return running(shared)(session)

    return {"Isolated, from `empty()`": opener}


def on_openvino(path, feed):
    import openvino

    def raw(_):
        precision = {"EXECUTION_MODE_HINT": "ACCURACY"}  # which is what safeort asks for
        compiled = openvino.Core().compile_model(path, "CPU", precision)
        return Contender(lambda: compiled(feed), after=lambda: compiled(feed).to_tuple())

    def ours(name, stack):
        return running(feed)(load(stack, path, name, device="openvino:CPU"))

    return {name: raw if "Raw" in name else functools.partial(ours, name) for name in WITH_NOISE}


_load_once = functools.cache(onnxruntime.InferenceSession)


def _run_in_pool(path, feed):
    return _load_once(path).run(None, feed)


def process_pools(path, feed):
    import loky
    import pebble

    def executor(make):
        def opener(stack):
            pool = stack.enter_context(make())
            return Contender(lambda: pool.submit(_run_in_pool, path, feed).result())

        return opener

    def pebbles(stack):
        pool = stack.enter_context(pebble.ProcessPool(1, context=get_context("spawn")))
        return Contender(lambda: pool.schedule(_run_in_pool, (path, feed)).result())

    return {
        "ProcessPoolExecutor": executor(lambda: ProcessPoolExecutor(1, get_context("spawn"))),
        "loky": executor(lambda: loky.ProcessPoolExecutor(1)),
        "pebble": pebbles,
    }


def on_an_accelerator(path, feed):
    """The path that a GPU's calls take, with the CPU doing the work."""

    def opener(name, stack):
        stack.enter_context(safeort.testing.fake_device("cuda"))
        return running(feed)(load(stack, path, name, device="cuda"))

    return {f"{name}, on a fake GPU": functools.partial(opener, name) for name in MODES[1:]}


def with_a_timeout(path, feed):
    def opener(name, stack):
        return running(feed)(load(stack, path, name, timeout=60))

    return {f"{name}, with a `timeout`": functools.partial(opener, name) for name in MODES[1:]}


# Limits: what no library could beat.


def native_call(path, feed):
    def opener(_):
        session = onnxruntime.InferenceSession(path)
        names, options = [port.name for port in session.get_outputs()], onnxruntime.RunOptions()
        run = session._sess.run
        return Contender(lambda: run(names, feed, options))

    return {"Limit: the native call": opener}


def plus_a_copy(path, feed):
    def opener(_):
        session, copies = onnxruntime.InferenceSession(path), copy.deepcopy(feed)

        def call():
            for name, array in feed.items():
                np.copyto(copies[name], array)
            return session.run(None, copies)

        return Contender(call)

    return {"Limit: raw and one `memcpy`": opener}


_ECHO = """
import os, pickle, sys, onnxruntime
session, feed = onnxruntime.InferenceSession(sys.argv[1]), pickle.load(sys.stdin.buffer)
os.write(1, b".")
while os.read(0, 1):
    session.run(None, feed)
    os.write(1, b".")
"""


def plus_a_round_trip(path, feed):
    """Another process that has the feed already, is woken by one byte and answers with one."""

    def opener(stack):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        child = stack.enter_context(subprocess.Popen(harness.python(_ECHO, path), **pipes))
        pickle.dump(feed, child.stdin)
        child.stdout.read(1)
        answer = onnxruntime.InferenceSession(path).run(None, feed)
        return Contender(
            lambda: child.stdin.write(b".") + len(child.stdout.read(1)), after=lambda: answer
        )

    return {"Limit: raw and a round trip on a pipe": opener}
