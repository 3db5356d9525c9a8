"""A library that the host uses through proxies: operations on its objects, and its callbacks."""

from __future__ import annotations

import collections
import contextlib
import copy
import importlib
import io
import json
import math
import operator
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from safeort._base import sync, unpatched
from safeort._workers import interpreter
from safeort._workers.protocol import messages, page, replies
from safeort._workers.worker import library_values as values
from safeort._workers.worker import table
from safeort._workers.worker.lane_server import LaneServer
from safeort._workers.worker.library_values import Held
from safeort.errors import UnsupportedError

_LISTEN_FOR = 1.0
# The model converter, which a worker hides from OpenVINO because it is most of its start-up time.
_CONVERTER = "openvino.tools.ovc"


class _Thread(unpatched.thread._local):
    lane: LaneServer | None = None  # whose request this thread is carrying out


_this = _Thread()
_released: collections.deque[int] = collections.deque()  # functions that the host may let go of
_callbacks: weakref.WeakValueDictionary[object, Callback] = weakref.WeakValueDictionary()
# The library's own threads that have a callback to make. Each waits to be lent a lane.
_borrowers = sync.Queue[tuple["sync.Queue[LaneServer]", sync.Latch]]()


def _import(name: str, submodules: list[str], path: list[str]) -> object:
    for index, entry in enumerate(path):
        if entry not in sys.path:
            sys.path.insert(index, entry)
    importlib.invalidate_caches()
    if sys.modules.get(_CONVERTER) is None:
        sys.modules.pop(_CONVERTER, None)
    try:
        for each in submodules:
            importlib.import_module(each)
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if interpreter.frozen():
            error.add_note(f"With PyInstaller, build with --collect-all {name.partition('.')[0]}")
        raise


# Any other operation is the special method of that name.
_OPERATIONS: dict[str, Callable[..., object]] = {
    "import": _import,
    "__call__": operator.call,
    "__getattribute__": getattr,
    "__bool__": bool,
    "__bytes__": bytes,
    "__dir__": dir,
    "__array__": np.asarray,
    "__copy__": copy.copy,
    "__deepcopy__": copy.deepcopy,
}


def operate(message: messages.Operate, lane: LaneServer) -> bytes:
    operation, payload, dropped, _ = message
    for number in dropped:
        table.free(number)
    writer = values.Writer(lane.page)
    try:
        outcome = _perform(operation, payload, lane, writer)
    except BaseException as error:
        trace = "".join(traceback.format_exception(type(error), error, _below_us(error)))
        outcome = "raised", writer.tree(error), trace
    writer.sources.clear()  # so that the functions among them are released with this reply
    if outcome[0] == "returned" and type(outcome[1]) in replies.SCALARS and not _released:
        return json.dumps(outcome[1]).encode()
    return _reply(lane, writer, *outcome)


def _perform(
    operation: str, payload: Any, lane: LaneServer, writer: values.Writer
) -> tuple[object, ...]:
    sources = writer.sources
    if type(payload) is bytes:
        arguments, keywords = _decode(payload, lane, sources)
    else:
        reference, others, keywords = payload
        sources.append(values.find(reference[0], reference[1], None))
        arguments = sources[0].value, *others
    target, outer = arguments[0], _this.lane
    try:
        _this.lane = lane
        result = (_OPERATIONS.get(operation) or getattr(type(target), operation))(
            *arguments, **keywords
        )
    finally:
        _this.lane = outer
    if operation == "__getattribute__":
        lasting = values.is_fixed_member(target, arguments[1], result)
        return "member" if lasting else "returned", writer.attribute(result, arguments[1])
    if result is None and len(sources) > 1:
        sources[0].keep_arrays((*arguments, *keywords.values()), sources)
    return "returned", writer.tree(result)


def _below_us(error: BaseException) -> Any:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return trace


def _reply(lane: LaneServer, writer: values.Writer, *trees: object) -> bytes:
    released = []
    while _released and not lane.words[page.ABANDONED]:
        with contextlib.suppress(IndexError):
            released.append(_released.popleft())
    lane.offer(writer.large, writer.made, writer.functions)
    return writer.finish([["plain", released], *trees])


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[str, object], object]

    def find_class(self, module: str, name: str) -> object:
        if name == "resolve" and module == messages.__name__:
            return self.resolve
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise UnsupportedError(
                f"A worker can't import {module}.{name}: {error}. Pass plain data in its place."
            ) from None


def _decode(payload: bytes, lane: LaneServer, sources: list[Held]) -> Any:
    """`sources` gets the objects and arrays that are among the values."""

    def resolve(kind: str, key: Any) -> object:
        if kind == "function":
            number, identity, name = key
            return _callbacks.setdefault(identity, Callback(number, name))
        sources.append(values.find(kind, key, lane.page))
        return sources[-1].value

    unpickler = _Unpickler(io.BytesIO(payload))
    unpickler.resolve = resolve
    return unpickler.load()


class Callback(values.HostFunction):
    """Stands for one of the application's functions."""

    def __init__(self, number: int, name: str) -> None:
        self.number, self.__name__ = number, name

    def __del__(self) -> None:
        _released.append(self.number)

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        lane, returned = _this.lane, sync.Latch()
        try:
            _this.lane = None  # a finalizer that calls back meanwhile can't have this lane too
            raised, result = self._call(lane or _borrow(returned), arguments, keywords)
        finally:
            _this.lane = lane
            returned.set()
        try:
            if raised:
                raise result
            return result
        finally:
            del result

    def _call(self, lane: LaneServer, *given: object) -> Any:
        writer = values.Writer(lane.page)
        request = _reply(lane, writer, "callback", ["function", self.number], writer.tree(given))
        try:
            return _decode(lane.call_back(request).payload, lane, [])
        except (EOFError, ConnectionError):
            raise KeyboardInterrupt("The application has left this call.") from None


def _borrow(returned: sync.Latch) -> LaneServer:
    inbox = sync.Queue[LaneServer]()
    _borrowers.put((inbox, returned))
    return inbox.get()


def listen(lane: LaneServer) -> bytes:
    """Lend the lane to the next of the library's own threads that calls back, if one does soon."""
    try:
        inbox, returned = _borrowers.get(timeout=_LISTEN_FOR)
    except sync.Empty:
        return _reply(lane, values.Writer(lane.page), "returned", False)
    inbox.put(lane)
    returned.wait(math.inf)
    return _reply(lane, values.Writer(lane.page), "returned", True)
