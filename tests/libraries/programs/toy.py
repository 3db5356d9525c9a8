"""A library with the habits of those that embed a runtime."""

import collections
import contextlib
import ctypes
import enum
import os
import queue
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

pid, thread, sleep = os.getpid, threading.get_ident, time.sleep
freed, listeners, saved, gate = [], [], [], queue.Queue()
Point = collections.namedtuple("Point", "x y")


class Status(enum.Enum):
    RUNNING, STOP = range(2)


class ToyError(ValueError):
    def __init__(self, code, *, detail):
        super().__init__(code)
        self.code, self.detail = code, detail

    def __str__(self):
        return f"code {self.code}: {self.detail}"


class Thing:
    def __init__(self, name="thing", *sources):
        self.name, self.inner, self.lock = name, None, threading.RLock()

    def __del__(self):
        freed.append(self.name)

    def __str__(self):
        return f"a {self.name}"

    @classmethod
    def create(cls):
        made = cls("outer")
        made.inner = cls("inner")
        return made

    def child(self):
        return Thing("child")

    def close(self):
        return "the library's own"

    def locked(self, function):
        with self.lock:
            return function(self)

    def work(self, flag):
        """Fails if it is called twice at once."""
        assert self.lock.acquire(blocking=False)
        open(flag, "w").close()
        while os.path.exists(flag):
            time.sleep(0.01)
        self.lock.release()

    def point_at(self, name, array):
        self.address = array.ctypes.data, array.nbytes

    def pointed_at(self):
        return ctypes.string_at(*self.address)


class Vector:
    def __init__(self, *items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __setitem__(self, index, item):
        self.items[index] = item

    def __eq__(self, other):
        return self.items == other.items if isinstance(other, Vector) else NotImplemented

    def __add__(self, other):
        return Vector(*self.items, *other.items)

    def __rmul__(self, times):
        return Vector(*self.items * times)


class Raw:
    """It gives numpy an address."""

    def __init__(self):
        self.array = np.arange(3.0)
        self.__array_interface__ = self.array.__array_interface__

    __array_interface__ = None


def echo(*arguments, **keywords):
    return arguments, keywords


def save(path, array):
    saved.append(weakref.ref(array))


def arrays_alive():
    return sum(each() is not None for each in saved)


def kind(value):
    return type(value).__name__


def call(function, *arguments, **keywords):
    return function(*arguments, **keywords)


def call_on_threads(function, count=1):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(function, range(count)))


def caught(function):
    try:
        function()
    except LookupError as error:
        return type(error).__name__, str(error)


def subscribe(function):
    listeners.append(function)


def unsubscribe(function):
    listeners.remove(function)


def publish_later():
    threading.Thread(target=lambda: [each(gate.get()) for each in listeners[:]]).start()


def fail():
    raise ToyError(7, detail="no good")


@contextlib.contextmanager
def forgiving():
    with contextlib.suppress(KeyError):
        yield Thing("entered")


def cycle():
    items = [1]
    items.append(items)
    return items


def crash(log=None):
    if log:
        with open(log, "a") as file:
            file.write("x")
    from safeort._workers.worker.server import _fail

    _fail("crash")


def hang(flag):
    open(flag, "w").close()
    time.sleep(1000)


def grow(keep):
    ballast = np.ones(200 << 20, np.uint8)
    time.sleep(0.3)
    listeners.append(ballast)
    return Thing() if keep else None
