"""A compiled model's infer requests. Threads that share one request get each other's results."""

from __future__ import annotations

import time
from collections.abc import Callable

from safeort._base import sync, vendors
from safeort._base.control import Companion, Control, locked
from safeort._model.values import (
    HostTensor,
)
from safeort._runtimes import failures
from safeort._runtimes.companions import Companions
from safeort._runtimes.openvino.core import Threads
from safeort._runtimes.openvino.native_types import (
    Compiled,
    Request,
    Tensor,
)
from safeort._system import native

Tensors = dict[int, Tensor]  # by the index of their input
Read = Callable[[Request], list[HostTensor]]


class Requests:
    """A CPU model with dynamic shapes is fragile. When one of its runs stops halfway, its
    nodes keep that run's shapes, and a later run can fail or be wrong. So it is compiled again
    first, and runs take turns (as they do inside OpenVINO) so that none slips in before that.
    Where that can't be done, runs aren't cancelled, and a late one fails when it has finished.
    """

    def __init__(
        self,
        compile_model: Callable[[], Compiled],
        *,
        on_cpu: bool,
        dynamic: bool | None,
        virtual: bool,
    ) -> None:
        self.closing = Control()
        self._owned: Companions[Request] = Companions()
        self._spare = Companion()  # its request never runs, so a question never finds it busy
        self._stopped_halfway = False
        self._adopt(compile_model())
        stateful = self.stateful = bool(self._all[0].query_state())
        if dynamic is None:  # only its ports can tell
            ports = *self.compiled.inputs, *self.compiled.outputs
            dynamic = any(port.get_partial_shape().is_dynamic for port in ports)
        fragile, ov = on_cpu and dynamic, vendors.openvino()
        strings = any(port.get_element_type() == ov.Type.string for port in self.compiled.outputs)
        self._infer = _fastest_infer(ov, share_outputs=not strings)  # OpenVINO warns if they are
        ranks = [port.get_partial_shape().rank for port in self.compiled.inputs]
        self.scalar_inputs = [i for i, r in enumerate(ranks) if r.is_static and not r.get_length()]
        one_stream = self.compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") == 1
        self.threaded = virtual or not one_stream  # its runs are handed to OpenVINO's threads
        self._recompile = compile_model if fragile and not stateful else None
        self._turn = sync.Lock() if self._recompile and one_stream else None
        self._cancellable = not stateful and (not fragile or one_stream)

    def _adopt(self, compiled: Compiled) -> None:
        first = compiled.create_infer_request()
        self.compiled, self._all, self._idle = compiled, [first], [first]
        self._owned.clear()

    def _own(self, control: Control | None) -> Request | None:
        """The request that belongs to this caller alone, if it has one."""
        companion = control and control.companion
        if not companion or not companion.own_state:
            return None
        return self._owned.of(companion, self.compiled.create_infer_request)

    def keeper_of_state(self, control: Control | None) -> Request:
        if (own := self._own(control)) is not None:
            return own
        if self.stateful:
            return self._all[0]
        return self._owned.of(self._spare, self.compiled.create_infer_request)

    def infer(
        self, tensors: Tensors, read: Read, control: Control | None, explain: Callable[[], None]
    ) -> list[HostTensor]:
        """`explain` raises if a failure was the feed's fault, in which case nothing has run."""
        if self._turn is None:
            return self._run(tensors, read, control, explain)

        def check() -> None:
            self.closing.check()
            if control is not None:
                control.check()

        return locked(self._turn, check, self._run, tensors, read, control, explain)

    def _run(
        self, tensors: Tensors, read: Read, control: Control | None, explain: Callable[[], None]
    ) -> list[HostTensor]:
        if self._stopped_halfway and self._recompile is not None:
            began = time.perf_counter()
            self._adopt(self._recompile())
            self._stopped_halfway = False
            if control is not None and control.deadline is not None:
                # Recompiling is not this run's time. If it were, each timeout would cause another.
                control.deadline += time.perf_counter() - began
        idle, request = self._idle, self._own(control)
        if request is not None or self.stateful:  # the caller of a stateful model holds the lock
            idle, request = [], request or self._all[0]
        else:
            try:
                request = idle.pop()
            except IndexError:
                request = self.compiled.create_infer_request()
                self._all.append(request)
        try:
            if self.closing.reason:
                raise self.closing.error()
            if control is not None and self._cancellable:
                control.guard(request.cancel, self._infer, request, tensors)
            else:
                self._infer(request, tensors)
            return read(request)
        except RuntimeError as error:
            failures.take(error)
            explain()
            self._stopped_halfway = True
            raise
        finally:
            idle.append(request)
            del request, idle  # an exception that the caller keeps would keep them

    def cancel(self) -> None:
        self.closing.stop("closed")
        for request in self._all + self._owned.all():
            request.cancel()

    def close(self) -> None:
        self._all, self._idle, self._recompile = [], [], None
        self.compiled = None  # type: ignore[assignment]  # nothing uses it after a close
        self._owned.clear()

    def after_fork(self) -> None:
        native.leak(self.compiled, self._all, self._owned.all(), self._recompile)
        if self._recompile is not None:  # compiling would wait for the threads that are gone
            self._recompile, self._turn, self._cancellable = None, None, False
        Threads.lost_at_work |= self._stopped_halfway


def _fastest_infer(ov: object, *, share_outputs: bool) -> Callable[[Request, Tensors], object]:
    """The native `infer` under OpenVINO's Python layer, if it takes the arguments that we know."""
    infer = getattr(getattr(getattr(ov, "_pyopenvino", None), "InferRequest", None), "infer", None)
    if infer and "inputs: dict, share_outputs: bool, decode_strings: bool" in (infer.__doc__ or ""):
        return lambda request, tensors: infer(request, tensors, share_outputs, False)
    return lambda request, tensors: request.infer(tensors, share_outputs=share_outputs)
