"""An interrupt that lands in a finalizer reaches the program, and the clean-up is finished."""

import gc
import time

import pytest

from safeort._base import finalizers


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt(), SystemExit(3)])
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_an_interrupt_is_raised_again(interrupt, in_a_cycle):
    calls = []

    def clean_up():
        calls.append(None)
        if len(calls) == 1:
            raise interrupt

    def drop():
        owner = finalizers.Finalized()
        owner.cycle = owner if in_a_cycle else None
        finalizers.arm(owner, clean_up)
        del owner
        if in_a_cycle:
            gc.collect()
        time.sleep(0)

    gc.collect()  # so that no other object's finalizer is there to take the interrupt
    with pytest.raises(type(interrupt)) as caught:
        drop()
    assert caught.value is interrupt
    assert len(calls) == 2


def test_a_disarmed_finalizer_does_nothing():
    calls, owner = [], finalizers.Finalized()
    finalizers.arm(owner, lambda: calls.append(None))
    finalizers.disarm(owner)
    del owner
    assert calls == []


def test_a_subclass_decides_whether_to_clean_up():
    class Chained(finalizers.Finalized):
        def __del__(self):
            finalizers.Finalized.__del__(self)

    class Replaced(finalizers.Finalized):
        def __del__(self):
            pass

    calls = []
    finalizers.arm(Chained(), lambda: calls.append("chained"))
    finalizers.arm(Replaced(), lambda: calls.append("replaced"))
    assert calls == ["chained"]
