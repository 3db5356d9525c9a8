"""Finalizers that don't swallow Ctrl-C.

Python prints and discards whatever `__del__` raises. A `try` inside `__del__` can't prevent that,
because an interrupt may land at a function's first instruction, before the `try` begins. So the
clean-up here runs in a generator that is already paused inside its `try`, and everything before and
after the generator is a C callable, in which no interrupt lands. An interrupt that the generator
caught is raised again at the next Python instruction after the finalizer.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator

from safeort._base import sync

Step = Callable[[], object]

_INTERRUPTS = (KeyboardInterrupt, SystemExit)  # a handler for SIGTERM usually raises the second


class _Del(property):
    """A `__del__` that is looked up and called without running any Python code."""

    def __call__(self, instance: object) -> None:
        """For a subclass whose own `__del__` calls `Base.__del__(self)`."""
        self.__get__(instance)()


class Finalized:
    """An object that cleans up when its last reference goes, unless the interpreter is exiting."""

    _safeort_finalizer: Step = tuple  # a C callable that does nothing
    __del__ = _Del(operator.attrgetter("_safeort_finalizer"))


def arm(owner: Finalized, clean_up: Step) -> None:
    """`clean_up` must not refer to `owner`. If it is interrupted, it is called again."""
    afterwards: list[Step] = []
    paused = _guarded(clean_up, afterwards)
    next(paused)
    steps = map(operator.call, itertools.chain(paused, afterwards))
    vars(owner)["_safeort_finalizer"] = functools.partial(collections.deque, steps, 0)


def disarm(owner: Finalized) -> None:
    vars(owner).pop("_safeort_finalizer", None)


def _guarded(
    clean_up: Step, afterwards: list[Step], exiting: Callable[[], bool] = sys.is_finalizing
) -> Iterator[Step]:
    try:
        yield tuple
        if not exiting():
            clean_up()
    except GeneratorExit:
        # Either it was disarmed, or the cycle collector has closed this generator just before
        # calling its owner's `__del__`. Only in the second case does anything read the list.
        afterwards += (lambda: exiting() or clean_up(),)
    except _INTERRUPTS as interrupt:
        if sync.on_main_thread():  # the only one that signal handlers run on
            afterwards.append(_raise_later(interrupt))
        clean_up()


class _Raiser:
    """Python's pending calls are C functions, so ours is `PyObject_IsTrue` on this object."""

    def __init__(self) -> None:
        self.interrupts: list[BaseException] = []

    def __bool__(self) -> bool:
        raise self.interrupts.pop().with_traceback(None)


_raiser = _Raiser()


def _raise_later(interrupt: BaseException) -> Step:
    """A C callable, after which the main thread's next Python code raises `interrupt`."""
    _raiser.interrupts.append(interrupt)
    api = ctypes.pythonapi
    return functools.partial(api.Py_AddPendingCall, api.PyObject_IsTrue, ctypes.py_object(_raiser))
