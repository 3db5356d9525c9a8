"""The worker process: its start, its control channel, and a thread for each lane."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import math
import os
import pickle
import signal
import sys
from collections.abc import Callable
from time import perf_counter as clock
from types import ModuleType
from typing import Any, NoReturn

from safeort import _crash, _runtimes
from safeort._base import sync
from safeort._base.control import Control
from safeort._runtimes import inheritance
from safeort._system import native, processes
from safeort._workers import launch
from safeort._workers.protocol import codec, messages, page, replies
from safeort._workers.worker import prepared, table
from safeort._workers.worker.lane_server import LaneServer
from safeort.errors import ModelLoadError, SafeOrtError

_LONG_ENOUGH_TO_LOAD = 0.01  # a call into a library that took this long may have loaded a driver


def main() -> NoReturn:
    _until_the_host_goes(lambda: _Server(json.loads(os.environ.pop(launch.MARKER))).serve())


def _until_the_host_goes(serve: Callable[[], object]) -> NoReturn:
    _or_exit(serve)
    os._exit(0)


def _or_exit(serve: Callable[[], object]) -> None:
    """Returns when the host hangs up. Any other failure ends the worker."""
    try:
        serve()
    except (EOFError, ConnectionError):
        return
    except BaseException:
        import traceback

        os.write(2, traceback.format_exc().encode(errors="replace"))
        os._exit(1)


class _Server:
    def __init__(self, config: dict[str, Any]) -> None:
        self._end = processes.become_worker(config["link"], low_priority=config["low"])
        self._config = config
        self._broken: SafeOrtError | None = None  # why no request can be served
        self._started = sync.Latch()
        self._lanes: dict[int, LaneServer] = {}
        self._for_main, self._main_is_free = sync.Queue[int](), True
        _crash.install(config["evidence"])
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._enter(config["folder"])

    def serve(self) -> NoReturn:
        """The main thread serves a lane too: a lone caller's model then runs where it would in an
        ordinary program, which drivers and the C library's heap both favour."""
        start = self._next_message()
        sync.start_thread("control", _until_the_host_goes, self._obey)
        self._start(start)
        self._started.set()
        while True:
            self._serve_lane(self._for_main.get())
            self._main_is_free = True

    def _next_message(self) -> Any:
        return codec.decode(codec.read_frame(self._end.read, None, exact=True)[1], self._end)

    def _obey(self) -> None:
        while True:
            match self._next_message():
                case messages.Open(number) as message:
                    low = self._config["low"]
                    self._lanes[number] = LaneServer(message, self._perform, low_priority=low)
                    del message
                    if self._main_is_free:
                        self._main_is_free = False
                        self._for_main.put(number)
                    else:
                        sync.start_thread("lane", self._serve_lane, number)
                case messages.Cancel(number):
                    with contextlib.suppress(KeyError):
                        self._lanes[number].cancel()
                case messages.Forget(number) if number in table.objects:
                    sync.soon("forget", self._forget, number)  # a driver may take its time

    def _serve_lane(self, number: int) -> None:
        self._started.wait(math.inf)
        _or_exit(self._lanes[number].serve)
        self._lanes.pop(number).finish()

    def _forget(self, number: int) -> None:
        table.free(number)
        for lane in list(self._lanes.values()):
            lane.forget(number)

    def _start(self, start: messages.Start) -> None:
        inheritance.adopt(start.settings)
        # OpenVINO imports its model converter if it can, which is most of its start-up time.
        sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
        try:
            if start.initializer is not None:
                pickle.loads(start.initializer)()
        except Exception as error:
            import traceback

            trace = "".join(traceback.format_exception(error))
            self._broken = ModelLoadError(f"The pool's initializer failed in a worker:\n{trace}")
        for runtime in start.runtimes:
            with contextlib.suppress(SafeOrtError):  # the load will say so
                _runtimes.require(runtime)

    def _perform(self, body: messages.Body, lane: LaneServer) -> list[object] | bytes:
        if self._broken is not None:
            raise self._broken
        match body:
            case messages.Operate():
                return self._operate(body, lane)
            case messages.Listen():
                return bytes(self._library.listen(lane))
            case messages.Load():
                return [self._load(body, lane)]
            case messages.Drop(model):
                self._forget(model)
            case messages.Apply(function, arguments):
                return [function(*arguments)]
            case messages.Fail(how):
                _fail(how)
        return []

    @functools.cached_property
    def _library(self) -> ModuleType:
        from safeort._workers.worker import library  # late, since most workers have no use for it

        return library

    def _operate(self, message: messages.Operate, lane: LaneServer) -> bytes:
        if message.folder != self._folder:
            self._enter(message.folder)
        began = clock()
        reply: bytes = self._library.operate(message, lane)
        if clock() - began > _LONG_ENOUGH_TO_LOAD:
            _crash.install(self._config["evidence"])  # a driver may have put in handlers of its own
        return reply

    def _load(self, message: messages.Load, lane: LaneServer) -> str:
        number, recipe, target, settings = message
        inheritance.adopt(settings)
        self._enter(recipe.plan.cwd)
        model = table.LoadedModel(backend := _runtimes.load(recipe, target, Control(what="load")))
        if not lane.words[page.ABANDONED]:
            table.objects[number] = model
        _crash.install(self._config["evidence"])  # a driver may have put in handlers of its own
        guessing = prepared.may_guess(recipe, target, backend.placement)
        if recipe.snapshot.model.size + recipe.snapshot.weights.size > page.AREA:
            native.trim_heap()
        return replies.loaded(backend.signature, backend.placement, guessing)

    def _enter(self, folder: str | None) -> None:
        self._folder = folder
        with contextlib.suppress(OSError):
            os.chdir(folder or os.curdir)


def _fail(how: str) -> NoReturn:
    if how == "crash":
        # A thread that starts at address 8 faults outside ctypes, which on Windows would turn the
        # access violation into an exception.
        if sys.platform == "win32":
            ctypes.windll.kernel32.CreateThread(None, 0, ctypes.c_void_p(8), None, 0, None)
        else:
            ctypes.memset(8, 0, 1)
    while True:
        sync.sleep(3600)
