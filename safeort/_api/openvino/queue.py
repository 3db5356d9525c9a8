"""AsyncInferQueue."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from safeort._api.openvino.base import OpenVinoHandle
from safeort._api.openvino.compiled import CompiledModel
from safeort._api.openvino.jobs import CallbackOrder
from safeort._api.openvino.request import InferRequest
from safeort._api.openvino.runner import FOREVER, Runner
from safeort._base import arguments, sync
from safeort._engine.lease import Ending
from safeort._engine.slot import may_wait

Callback = Callable[[InferRequest, Any], object]
_MAX_JOBS = 4096


class _Queue:
    """A request is idle when its latest job has finished.

    There is no list of idle requests to take one out of, so no interrupt can lose a request.
    """

    def __init__(self, requests: list[InferRequest]) -> None:
        self.ending: Ending | None = None
        self.handles = requests
        self.runners: list[Runner] = [request._safeort_live() for request in requests]
        self.userdata: list[object] = [None] * len(requests)
        self._by_age = collections.deque(range(len(requests)))  # the least recently started first
        self._errors: collections.deque[BaseException] = collections.deque()
        self._reserved: int | None = None  # named to the caller, who may be filling its tensors
        self._lock = sync.Lock()
        order = CallbackOrder()
        for runner in self.runners:
            runner.order = order

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None:
        self.ending = self.ending or ending
        if ending.how != "dropped":  # a dropped queue's requests may still be in use
            deadline = sync.deadline_in(timeout)
            for runner in self.runners:
                if runner.job is not None and wait and may_wait():
                    runner.job.wait(sync.remaining(deadline, FOREVER))
                    runner.close(ending, 0)

    def set_callback(self, callback: Callback) -> None:
        userdata = self.userdata  # the requests must not keep the queue alive

        def notify(index: int, handle: InferRequest, _: Runner) -> None:
            callback(handle, userdata[index])

        for index, runner in enumerate(self.runners):
            runner.callback = functools.partial(notify, index)

    def idle(self) -> int | None:
        """The request to use next. A callback that finds no other gets its own."""
        self.report()
        reserved, own = self._reserved, None
        for index in list(self._by_age) if reserved is None else [reserved, *self._by_age]:
            job = self.runners[index].job
            if job is None or job.finished.done or (job.thread is None and job.wait(0)):
                self.report()
                return index
            if job.thread == sync.get_ident():
                if index == reserved:
                    return index
                own = index
        return own

    def reserve(self) -> int:
        while True:
            with self._lock:
                if (index := self.idle()) is not None:
                    self._reserved = index
                    return index
            self._pause()

    def start(self, inputs: object, userdata: object, share: bool) -> None:
        while True:
            with self._lock:  # which is never held while waiting: a callback may start a job too
                if (index := self.idle()) is not None:
                    return self._start(index, inputs, userdata, share)
            self._pause()

    def _pause(self) -> None:
        if (oldest := self.runners[self._by_age[0]].job) is not None:
            oldest.wait(sync.SLICE)

    def _start(self, index: int, inputs: object, userdata: object, share: bool) -> None:
        handle, self.userdata[index] = self.handles[index], userdata
        handle._safeort_live().start(handle, inputs, share, None, self._errors.append)
        self._by_age = collections.deque([*(i for i in self._by_age if i != index), index])
        self._reserved = None

    def wait_all(self) -> None:
        jobs = None
        while jobs != (jobs := [runner.job for runner in self.runners]):
            for runner in self.runners:
                runner.wait(FOREVER)
        self.report()

    def report(self) -> None:
        """Raise the first failure since the last report."""
        if not self._errors:
            return
        errors = []
        with contextlib.suppress(IndexError):
            while self._errors:
                errors.append(self._errors.popleft())
        if len(errors) > 1:
            errors[0].add_note(f"{len(errors) - 1} more of the queue's jobs failed too.")
        if errors:
            raise errors[0]


class AsyncInferQueue(OpenVinoHandle[_Queue]):
    """OpenVINO's `AsyncInferQueue`: `jobs` requests, or as many as suit the device.

    The error of a job or of its callback is raised once, by the next call that waits.
    """

    _safeort_noun = "AsyncInferQueue"

    def __init__(self, model: CompiledModel, jobs: int = 0) -> None:
        if not isinstance(model, CompiledModel):
            raise TypeError(
                f"AsyncInferQueue() takes a model that safeort's Core compiled, not {model!r:.100}"
            )
        count = arguments.integer("jobs", jobs, 0, _MAX_JOBS)
        count = count or int(model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        requests = [model.create_infer_request() for _ in range(count)]
        self._safeort_own(_Queue(requests))

    def start_async(
        self, inputs: object = None, userdata: object = None, share_inputs: bool = False
    ) -> None:
        """Wait for an idle request, and start a run on it.

        If this raises an earlier job's error, the new job was not started: call it again.
        """
        self._safeort_live().start(inputs, userdata, share_inputs)

    def set_callback(self, callback: Callback) -> None:
        """Have `callback(request, userdata)` called, on another thread, after each good run.

        The calls come one at a time, in the order in which the runs were started.
        """
        arguments.callback("callback", callback)
        self._safeort_live().set_callback(callback)

    def wait_all(self) -> None:
        """Wait for every run and callback."""
        self._safeort_live().wait_all()

    def is_ready(self) -> bool:
        """Whether `start_async` would not have to wait."""
        return self._safeort_live().idle() is not None

    def get_idle_request_id(self) -> int:
        """Wait for an idle request, and return the index of the one that is next to be used."""
        return self._safeort_live().reserve()

    @property
    def userdata(self) -> list[Any]:
        """What each request was last started with."""
        return list(self._safeort_live().userdata)

    def __len__(self) -> int:
        return len(self._safeort_live().handles)

    def __getitem__(self, index: int) -> InferRequest:
        return self._safeort_live().handles[index]

    def __iter__(self) -> Iterator[InferRequest]:
        return iter(self._safeort_live().handles)
