"""A swap is a load: its warm-up falls back, runs under load_timeout and can be cancelled."""

import contextlib
import threading

import pytest

import safeort
from safeort import DeadlineError, FallbackWarning, SwapError

from support import Background, until
from support.models import FEED, LOOP, add, shaders, turns

BOTH = ["webgpu", "cpu"]
FOR_EVER = turns(10**12)


def test_a_swap_falls_back_when_its_warmup_crashes(gpu, isolate):
    session = isolate(add(1), device=BOTH, warmup=FEED)
    gpu.fail("segv")
    with pytest.warns(FallbackWarning, match="webgpu"):
        session.swap(add(2), warmup=FEED)
    assert (session.run(None, FEED)[0][0], session.device) == (2, "cpu")


def test_a_swap_may_take_longer_to_warm_up_than_a_run_may_take(gpu, isolate):
    session = isolate(add(1), device=BOTH, timeout=0.5, load_timeout=60, warmup=FEED)
    gpu.fail("compile")
    session.swap(add(2), warmup=FEED)
    assert (session.run(None, FEED)[0][0], session.device) == (2, "webgpu")


def test_a_candidate_that_is_too_slow_once_it_is_warm_is_refused(make, isolated):
    session = make(add(1), isolated=isolated, timeout=0.005, load_timeout=60)
    with pytest.raises(SwapError) as caught:
        session.swap(LOOP, warmup=turns(100_000))
    assert isinstance(caught.value.__cause__, DeadlineError)
    assert (session.run(None, FEED, timeout=60)[0][0], session.generation) == (1, 1)


def test_a_candidate_that_a_slow_gpu_makes_late_is_refused(gpu, isolate):
    session = isolate(add(1), device="webgpu", timeout=0.02, load_timeout=60, warmup=FEED)
    gpu.fail("slow")
    with pytest.raises(SwapError) as caught:
        session.swap(add(2), warmup=FEED)
    assert isinstance(caught.value.__cause__, DeadlineError)
    assert session.run(None, FEED, timeout=60)[0][0] == 1


def test_load_timeout_ends_a_swaps_endless_warmup(isolate):
    session = isolate(add(1))
    with pytest.raises(SwapError) as caught:
        Background(session.swap, LOOP, warmup=FOR_EVER, load_timeout=0.8).result(15)
    assert isinstance(caught.value.__cause__, DeadlineError)
    assert session.run(None, FEED)[0][0] == 1


@pytest.mark.filterwarnings("ignore::safeort.FallbackWarning")
def test_load_timeout_ends_a_swap_whose_driver_hangs(gpu, isolate):
    session = isolate(add(1), device=BOTH, warmup=FEED)
    gpu.fail("hang")
    with contextlib.suppress(SwapError):
        Background(session.swap, add(2), warmup=FEED, load_timeout=2).result(15)
    gpu.mend()
    assert gpu.struck()
    assert (session.run(None, FEED)[0][0], session.device) in [(1, "webgpu"), (2, "cpu")]


def test_a_swap_can_be_cancelled_while_it_warms_up(isolate):
    session, warming = isolate(add(1)), threading.Event()

    def on_progress(stage, device):
        if stage == "warming":
            warming.set()

    with safeort.SessionOptions() as options:
        settings = {"sess_options": options, "warmup": FOR_EVER, "on_progress": on_progress}
        swap = Background(session.swap, LOOP, **settings)
        assert warming.wait(30)
        options.set_load_cancellation_flag(True)
        with pytest.raises(SwapError):
            swap.result(15)
    assert session.run(None, FEED)[0][0] == 1


def test_a_swap_can_be_cancelled_while_the_driver_compiles(gpu, isolate):
    session = isolate(add(1), device="webgpu", warmup=FEED)
    gpu.fail("compile")
    with safeort.SessionOptions() as options:
        swap = Background(session.swap, shaders(8), sess_options=options, warmup=FEED)
        until(gpu.struck)
        options.set_load_cancellation_flag(True)
        with pytest.raises(SwapError):
            swap.result()
    assert (session.run(None, FEED)[0][0], session.generation) == (1, 1)


@pytest.mark.filterwarnings("ignore::safeort.FallbackWarning")
def test_a_swap_that_names_a_device_tries_it_afresh(gpu, isolate):
    session = isolate(add(1), device=BOTH, retries=3)
    session.run(None, FEED)
    gpu.fail("segv")
    assert (session.run(None, FEED)[0][0], session.device) == (1, "cpu")
    gpu.mend()
    session.swap(device=BOTH)
    assert (session.run(None, FEED)[0][0], session.device) == (1, "webgpu")
