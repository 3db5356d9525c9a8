"""What belongs to a device that takes turns is freed in its turn, whoever drops it."""

import gc

import pytest

from safeort._runtimes import serialized


class Wrapper:
    """Like onnxruntime's Python classes, it holds its native half in an attribute."""

    def __init__(self, native):
        self.native = native


class Native:
    def __init__(self, freed, bound=None):
        self.freed, self.bound = freed, bound

    def __del__(self):
        self.freed.append(serialized.Device.lock._is_owned())


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_dropped_binding_and_its_values_are_freed_under_the_lock(in_a_cycle):
    freed = []
    binding = serialized.guard(Wrapper(Native(freed, serialized.guard(Wrapper(Native(freed))))))
    holder = [binding]
    if in_a_cycle:
        holder.append(holder)
    del binding
    serialized.exclusively(int)
    assert freed == []
    del holder
    gc.collect()
    assert freed == []
    serialized.exclusively(int)
    assert freed == [True, True]
