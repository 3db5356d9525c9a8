"""The worker process: a table of objects, and a thread for each lane that serves calls on them."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from numpy import ndarray

from safeort import _crash, _runtimes
from safeort._base import sync, vendors
from safeort._base.control import Companion, Control
from safeort._base.raw_errors import translate
from safeort._model.settings import Settings
from safeort._model.values import Adapter, Array, Packed
from safeort._runtimes import inheritance, locality
from safeort._runtimes.protocol import Backend, warm
from safeort._system import native, processes
from safeort._workers import launch
from safeort._workers.host import forecast, roaming
from safeort._workers.host.fastpath import Rehearsed, Repertoire
from safeort._workers.protocol import codec, messages, page, replies
from safeort.errors import InferenceError, ModelLoadError, SafeOrtError

_table: dict[int, Any] = {}
_own_numbers = itertools.count(-1, -1)


def main() -> NoReturn:
    _until_the_host_goes(lambda: _Worker(json.loads(os.environ.pop(launch.MARKER))).serve())


def _until_the_host_goes(serve: Callable[[], object]) -> NoReturn:
    _or_exit(serve)
    os._exit(0)


def _or_exit(serve: Callable[[], object]) -> None:
    try:
        serve()
    except (EOFError, ConnectionError):
        return
    except BaseException:
        import traceback

        os.write(2, traceback.format_exc().encode(errors="replace"))
        os._exit(1)


class _Worker:
    def __init__(self, config: dict[str, Any]) -> None:
        self._end = processes.become_worker(config["link"], low_priority=config["low"])
        self.config = config
        self.broken: SafeOrtError | None = None  # why no request can be served
        self.started = sync.Latch()
        self.lanes: dict[int, _Lane] = {}
        self._for_main, self._main_is_free = sync.Queue[_Lane](), True
        _crash.install(config["evidence"])
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _enter(config["folder"])

    def serve(self) -> NoReturn:
        """The main thread serves a lane too: a lone caller's model then runs where it would in an
        ordinary program, which drivers and the C library's heap both favour."""
        start = self._next_message()
        sync.start_thread("control", _until_the_host_goes, self._obey)
        self._start(start)
        self.started.set()
        while True:
            self._for_main.get().attend()
            self._main_is_free = True

    def _next_message(self) -> Any:
        return codec.decode(codec.read_frame(self._end.read, None, exact=True)[1], self._end)

    def _obey(self) -> None:
        while True:
            match self._next_message():
                case messages.Open(number, channel, memory):
                    self.lanes[number] = _Lane(self, number, channel, memory)
                    if self._main_is_free:
                        self._main_is_free = False
                        self._for_main.put(self.lanes[number])
                    else:
                        sync.start_thread("lane", self.lanes[number].attend)
                    del channel, memory
                case messages.Cancel(number):
                    with contextlib.suppress(KeyError):
                        self.lanes[number].cancel()
                case messages.Forget(number) if number in _table:
                    sync.soon("forget", self._forget, number)  # a driver may take its time

    def _forget(self, number: int) -> None:
        if isinstance(_table.pop(number, None), memoryview):
            for lane in list(self.lanes.values()):
                with contextlib.suppress(AttributeError):  # it has just ended
                    lane.repertoire.release()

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
            self.broken = ModelLoadError(f"The pool's initializer failed in a worker:\n{trace}")
        for runtime in start.runtimes:
            with contextlib.suppress(SafeOrtError):  # the load will say so
                _runtimes.require(runtime)


def _enter(folder: str | None) -> None:
    with contextlib.suppress(OSError):
        os.chdir(folder or os.curdir)


class _Model:
    """Closed when the table and the last call have both let go of it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def __del__(self) -> None:
        self.backend.close(True)


class _Lane:
    def __init__(self, worker: _Worker, number: int, channel: Any, memory: Any) -> None:
        self._worker = worker
        self._number = number
        self._end = processes.WorkerEnd(channel)
        self._page = None
        with contextlib.suppress(FileNotFoundError):
            self._page = memory and processes.attach_memory(memory, page.SIZE)
        self._words = page.words_of(self._page)
        self._using: _Model | None = None
        self._control: Control | None = None
        self._cancelled = False
        self._large: list[Array] = []  # the last reply's, until there is room for them
        self._made: list[int] = []  # and the values that it left on a device
        self.repertoire = Repertoire(
            self._words, self._backend, self._new_control, low_priority=worker.config["low"]
        )

    def attend(self) -> None:
        self._worker.started.wait(math.inf)
        words = self._words
        words[page.PYTHON_THREAD], words[page.THREAD] = sync.get_ident(), _crash.enter_thread()
        _or_exit(self._serve)
        del self._worker.lanes[self._number], self.repertoire
        for number in self._made if words[page.ABANDONED] else ():
            _table.pop(number, None)
        self._using = None
        words[page.GONE] = 1

    def _serve(self) -> None:
        words, repertoire, end = self._words, self.repertoire, self._end
        for count in itertools.count(1):
            tag, data = codec.read_frame(end.read, None)
            if words[page.ABANDONED]:
                return
            self._made = []
            if data:
                words[page.TAKEN] = tag
                reply = self._answer(tag, data)
                del data
                self._using = None
                end.write(codec.PREFIX.pack(tag, len(reply)) + reply)
                del reply
            else:
                repertoire.serve()
                end.write(codec.PREFIX.pack(tag, 0))
                repertoire.linger(count)
                self._using = self._control = None

    def cancel(self) -> None:
        self._cancelled = True
        if (control := self._control) is not None:
            control.stop("terminate")

    def _backend(self, model: int) -> Backend:
        using = self._using = _table[model]
        return using.backend  # type: ignore[no-any-return]

    def _new_control(self, options: Settings | None, companion: int = 0) -> Control:
        control = self._control = Control()
        control.options, control.companion = options, _table[companion] if companion else None
        if self._cancelled:  # it overtook the request
            control.stop("terminate")
        return control

    def _answer(self, tag: int, data: bytes | bytearray) -> bytes:
        body = None
        try:
            body, newcomers = codec.decode(data, self._end)
            for number, newcomer in newcomers.items():
                if number not in _table:
                    _table.setdefault(number, _admit(newcomer))
            if self._worker.broken is not None:
                raise self._worker.broken
            if isinstance(body, messages.Room):
                return self._hand_over(body)
            writer = replies.Writer(self._page, self._keep)
            if isinstance(body, messages.Run):
                trees = self._run(tag, body, writer)
            else:
                trees = list(map(writer.tree, self._perform(body)))
            self._large = writer.large
            return writer.finish(trees)
        except SafeOrtError as error:
            return replies.failure(error)
        except Exception as error:
            cls = ModelLoadError if isinstance(body, messages.Load | None) else InferenceError
            return replies.failure(translate(cls, f"The worker failed: {error!r}", error))
        finally:
            self._control = None
            self._words[page.REPLIED] = tag

    def _run(self, tag: int, run: messages.Run, writer: replies.Writer) -> list[Any]:
        backend, options = self._backend(run.model), run.options
        feed = {name: self._unpack(value) for name, value in run.feed.items()}
        if options is not None and options.calls:
            calls = [(method, tuple(map(self._unpack, given))) for method, given in options.calls]
            options = options._replace(calls=tuple(calls))
        control = self._new_control(options, run.companion)
        if run.places is not None:
            places = {name: self._unpack(place) for name, place in run.places.items()}
            if run.guessed:
                results = forecast.run(backend, run.guessed, places, feed, control)
            else:
                results = backend.run_into(places, feed, control)
            trees = [
                replies.FILLED if result is place is not None else writer.tree(result)
                for result, place in zip(results, places.values(), strict=True)
            ]
        else:
            trees = list(map(writer.tree, backend.run(run.names, feed, control)))
        if run.rehearse:
            self._rehearse(tag, run._replace(options=options), feed, trees, writer.views)
        return trees

    def _rehearse(
        self, tag: int, run: messages.Run, feed: Any, trees: list[Any], views: list[Array]
    ) -> None:
        small = [i for i, tree in enumerate(trees) if tree != replies.FILLED and tree[0] == "small"]
        if len(small) + len(roaming.among(run.places)) != len(trees):
            return
        large = None
        if run.places or roaming.among(run.feed):
            feed, large = {}, roaming.Arrangements(run.feed, run.places, self._unpack)
        outputs = [(index, view, view.shape) for index, view in zip(small, views, strict=True)]
        routines = self.repertoire.routines
        for model in routines.keys() - _table.copy().keys():
            del routines[model]
        routines[run.model] = Rehearsed(run.names, feed, outputs, run.options, run.stoppable, large)
        self._words[page.KEPT], self.repertoire.long = tag, True

    def _perform(self, body: messages.Body) -> list[Any]:
        match body:
            case messages.Load(model, recipe, target, settings):
                inheritance.adopt(settings)
                _enter(recipe.plan.cwd)
                backend = _runtimes.load(recipe, target, Control(what="load"))
                self._using = _Model(backend)
                if not self._words[page.ABANDONED]:
                    _table[model] = self._using
                _crash.install(self._worker.config["evidence"])  # a driver may have its own
                if recipe.snapshot.model.size + recipe.snapshot.weights.size > page.AREA:
                    native.trim_heap()
                guessing = forecast.is_invisible(recipe, target, backend.placement)
                return [replies.loaded(backend.signature, backend.placement, guessing)]
            case messages.Warm(model, feed):
                warm(self._backend(model), feed, self._new_control(None))
            case messages.Invoke(model, method, arguments, companion):
                control = self._new_control(None, companion)
                return [self._backend(model).call(method, arguments, control)]
            case messages.Read(value):
                return [locality.use(_table[value].numpy)]
            case messages.Write(value, source):
                locality.use(_table[value].update_inplace, self._unpack(source))
            case messages.Drop(model):
                _table.pop(model, None)
            case messages.Apply(function, arguments):
                return [function(*arguments)]
            case messages.Collect():
                outcome, self.repertoire.outcome = self.repertoire.outcome, []
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
        return []

    def _unpack(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple:
            number, offset, shape, code = value
            return ndarray(
                shape, page.TYPES[code], _table[number] if number else self._page, offset
            )
        if kind is messages.Ref:
            return _table[value.number]
        if kind is list:
            return list(map(self._unpack, value))
        if kind is Packed:
            return value._replace(data=self._unpack(value.data))
        return value

    def _hand_over(self, room: messages.Room) -> bytes:
        large, self._large, rest = self._large, [], []
        for array, spot in zip(large, room.spots, strict=True):
            if spot is None:
                rest.append(array.tobytes())
            else:
                self._unpack(spot)[...] = array
        return b"".join(rest)

    def _keep(self, value: Any) -> list[Any] | None:
        if not (vendors.is_raw(value, "OrtValue") and value.is_tensor()):
            return None
        self._made.append(number := next(_own_numbers))
        _table[number] = value
        where = value.device_name(), value.data_ptr()
        return [number, value.element_type(), value.shape(), *where]


def _admit(newcomer: messages.Newcomer) -> object:
    match newcomer:
        case messages.Memory(token, size):
            return processes.attach_memory(token, size)
        case messages.NewCompanion(own_state):
            return Companion(own_state=own_state)
        case messages.NewAdapter(data):
            return Adapter(data)
