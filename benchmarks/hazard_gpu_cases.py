"""The cases for hazards.py that need the WebGPU stack, whose driver fails on demand."""

import itertools
import os
import signal
import sys
import time
import warnings

import numpy as np
from hazard_cases import case, in_threads

import safeort

from support import gpu, wrong_models
from support import models as m

LARGE = {"x": np.ones(10_000_000, "f")}  # more than the provider has allocated already


def on_gpu(api, k=1, model=None, **keywords):
    """A session that prefers the GPU and may use the CPU."""
    if not api.raw:
        with warnings.catch_warnings(action="ignore"):  # or a missing GPU would pass for no harm
            session = api.session(model or m.add(k), device=["webgpu", "cpu"], **keywords)
    else:
        options = api.ort.SessionOptions()
        devices = [d for d in api.ort.get_ep_devices() if d.ep_name == "WebGpuExecutionProvider"]
        options.add_provider_for_devices(devices[:1], {})
        session = api.session(model or m.add(k), options=options)
    assert "start_on" in keywords or session.get_providers()[0] == "WebGpuExecutionProvider"
    return session


def register(api):
    if api.raw:
        import onnxruntime_ep_webgpu as plugin

        api.ort.register_execution_provider_library("webgpu", plugin.get_library_path())


def started(api):
    register(api)
    session = on_gpu(api)
    session.run(None, m.FEED)
    return session


def right(session, feed=m.FEED, k=1, **keywords):
    return np.array_equal(session.run(None, feed, **keywords)[0], feed["x"] + k)


def fault_in_a_run(api, how, feed=m.FEED):
    """One run meets the fault, and may fail. The next must be right."""
    session, reported = started(api), None
    gpu.fail(how, once=True)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            if not right(session, feed, **{} if api.raw else {"timeout": 5}):
                return "wrong result"
        except Exception as error:
            reported = error
        assert gpu.struck(), "the fault never came"
        try:
            if not right(session):
                return "wrong results from then on"
        except Exception:
            return "every later run fails"
    fallbacks = [w.message for w in warned if w.category is safeort.FallbackWarning]
    if reported or fallbacks:
        raise reported or fallbacks[0]
    return True


@case(24, gpu=True)
def driver_segfaults(api):
    """GPU: run while the driver segfaults"""
    return fault_in_a_run(api, "segv")


@case(25, gpu=True)
def driver_aborts(api):
    """GPU: run while the driver aborts"""
    return fault_in_a_run(api, "abort")


@case(26, gpu=True)
def driver_hangs(api):
    """GPU: run while the driver hangs"""
    return fault_in_a_run(api, "hang")


@case(27, gpu=True)
def device_lost(api):
    """GPU: go on after the device is lost"""
    return fault_in_a_run(api, "lost")


@case(28, gpu=True)
def out_of_memory(api):
    """GPU: go on after one allocation has failed"""
    return fault_in_a_run(api, "memory", LARGE)


@case(29, gpu=True)
def crash_while_freeing(api):
    """GPU: free a session while the driver crashes on freeing"""
    sessions = [started(api)]
    sessions[0].run(None, LARGE)
    gpu.fail("free", once=True)
    api.free(sessions)
    gpu.mend()
    return right(on_gpu(api)) or "wrong result"


@case(30, tries=3, gpu=True)
def session_for_each_thread(api):
    """GPU: three threads use a session each"""
    register(api)

    def work(k):
        for _ in range(3):
            sessions = [on_gpu(api, k)]
            if not all(right(sessions[0], k=k) for _ in range(50)):
                return False
            api.free(sessions)
        return True

    return all(in_threads(3, work)) or "wrong result"


@case(31, gpu=True)
def fork_after_a_load(api):
    """GPU: fork after a load, and run in the child"""
    session = started(api)
    if (child := os.fork()) == 0:
        signal.alarm(15)
        return right(session) or "wrong result in the child"
    if status := os.waitpid(child, 0)[1]:
        return "the child hangs" if status == signal.SIGALRM else "the child dies"
    return sys.exit(0) if right(session) else "wrong result"  # the child has printed the outcome


def checking(api, model, **keywords):
    """As `on_gpu`, for any model, with the keywords that ask safeort for more."""
    register(api)
    return on_gpu(api, model=model, **keywords)


@case(32, gpu=True)
def model_is_computed_wrongly(api):
    """GPU: run a float16 model that overflows there (`verify=True`)"""
    model, feed = next(iter(wrong_models.ON_WEBGPU.values()))
    with warnings.catch_warnings(action="ignore"):
        (y,) = checking(api, model, verify=True).run(None, feed)
    return bool(y.any(axis=1).all()) or "wrong result"


@case(33, gpu=True)
def wrong_on_large_inputs(api):
    """GPU: send a request that is too large for the driver (`verify=True`)"""
    session = checking(api, m.add(1), verify=True)
    gpu.fail("large")
    with warnings.catch_warnings(action="ignore"):
        return (right(session) and right(session, LARGE)) or "wrong result"


@case(34, gpu=True)
def goes_blank(api):
    """GPU: go on for 10 s after the driver has gone blank (`verify=True`)"""
    session = checking(api, m.add(1), verify=True)
    session.run(None, m.FEED)
    gpu.fail("wrong")
    return recovers(lambda n: right(session, {"x": m.X * n})) or "wrong results from then on"


@case(35, gpu=True)
def slower_than_the_cpu(api):
    """GPU: go on for 10 s on a GPU that is slower than the CPU (`choose="fastest"`)"""
    gpu.fail("slow")
    session = checking(api, m.add(1), choose="fastest")
    return recovers(lambda _: seconds(session.run, None, m.FEED) < 0.02) or "stays slow"


@case(36, gpu=True)
def shaders_compile(api):
    """GPU: ask for a first answer while shaders compile (`start_on="cpu"`)"""
    started(api)
    gpu.fail("compile")
    took = seconds(lambda: on_gpu(api, model=m.shaders(8), start_on="cpu").run(None, m.FEED))
    gpu.mend()
    return took < 4 or f"waits {took:.0f} s"


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def recovers(fine):
    end = time.perf_counter() + 10
    with warnings.catch_warnings(action="ignore"):
        for number in itertools.count(2):
            if fine(number) or time.perf_counter() > end:
                return fine(number + 1)
