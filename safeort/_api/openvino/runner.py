"""An infer request without its handle: its tensors, and its one run at a time.

The tensors live in this process in either mode, so they outlive a worker. A value becomes an
`openvino.Tensor` only once somebody has asked for one, which saves most runs a copy.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from safeort._api import background
from safeort._api.openvino import conversion
from safeort._api.openvino.base import (
    control_for,
    from_a_callback,
    inference_error,
    invalid,
    invoke,
    perform,
)
from safeort._api.openvino.conversion import VIEWABLE, Batch, Input, ModelPorts
from safeort._api.openvino.jobs import CallbackOrder, Job
from safeort._api.openvino.native import Tensor
from safeort._api.openvino.ports import Ports, Results
from safeort._api.openvino.states import States
from safeort._base import sync
from safeort._base.control import Companion, Control
from safeort._base.raw_errors import also, as_runtime_error
from safeort._engine.calls import Run
from safeort._engine.lease import Ending
from safeort._engine.slot import Slot, may_wait
from safeort._model.values import Array, Packed
from safeort._runtimes.openvino import tensors
from safeort.errors import InferenceError, OwnershipError, SafeOrtError

FOREVER = 1e9
Outputs = Sequence[Array | Packed]
LastRun = tuple[dict[int, Tensor | Array | Packed], Outputs]


class Runner:
    def __init__(self, slot: Slot, ports: ModelPorts, owner: object) -> None:
        self.slot, self.ports = slot, ports
        self.owner = owner  # the CompiledModel, kept open
        self.ending: Ending | None = None
        self.userdata: object = None
        self.callback: Callable[[Any, Runner], object] | None = None  # the first is the handle
        self.order: CallbackOrder | None = None  # its queue's, if it is in one
        self.latency = 0.0
        self.job: Job | None = None  # the latest
        # A companion ties this request to one native request. Without one, any of them serves.
        self._companion = Companion(own_state=True) if ports.per_request else None
        self.states = States(functools.partial(Runner.invoke, weakref.proxy(self)))
        self._inputs: dict[int, Input] = {}
        self._bound: set[int] = set()  # inputs whose tensor the caller set or asked for
        self._shared: set[int] = set()  # inputs that lie in an array of the caller's
        self._outputs: dict[int, Tensor | Array | Packed] = {}
        # A run claims the request by entering its control here, inside a `try`. Taking it out is
        # one C call, made first in the handler, so that no interrupt can leave the request busy.
        self._running: dict[Control, None] = {}

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None:
        self.ending = self.ending or ending
        job, limit = self.job, FOREVER if timeout is None else timeout
        if job is not None and wait and may_wait() and not job.wait(limit):
            job.control.stop("closed")
        if not self._running:
            self._companion, self._inputs, self._outputs, self.owner = None, {}, {}, None

    # Tensors.

    def check_idle(self) -> None:
        self._forget_a_run_lost_in_a_fork()
        if self._running:
            raise _busy()

    def tensor(self, ports: Ports, index: int) -> Tensor:
        self.check_idle()
        is_input = ports.kind == "input"
        value = self._inputs.get(index) if is_input else self._outputs.get(index)
        if isinstance(value, Batch):
            raise invalid(
                "get_tensor shall not be used together with batched set_tensors/set_input_tensors. "
                "Write to the tensors of the batch."
            )
        if value is None:
            tensor = conversion.blank(ports, index)
        elif isinstance(value, Tensor):
            tensor = value
        else:
            shared = is_input and index in self._shared
            tensor = tensors.around(value) if shared else tensors.copy_of(value)
        if is_input:
            self._inputs[index] = tensor
            self._bound.add(index)
        else:
            self._outputs[index] = tensor
        return tensor

    def bind(self, ports: Ports, index: int, tensor: object) -> None:
        self.check_idle()
        if ports.kind == "output":
            self._outputs[index] = conversion.check_tensor(ports, index, tensor)
            return
        if isinstance(tensor, Batch):
            conversion.check_tensor(ports, index, tensor.joined())
            self._inputs[index] = tensor
        else:
            self._inputs[index] = conversion.check_tensor(ports, index, tensor)
        self._shared.discard(index)
        self._bound.add(index)

    def take_over(self, state: Companion | None, states: States, last: LastRun) -> None:
        """Carry on from the calls that were made on the CompiledModel itself."""
        if state is not None:
            self._companion, self.states = state, states
        for index, value in last[0].items():
            self._take(index, value, share=True)
        self._outputs = dict(enumerate(last[1]))

    def results(self) -> Results:
        self.check_idle()
        return self._copy_results(decode_strings=True)

    def _copy_results(self, decode_strings: bool) -> Results:
        ports, copies = self.ports.outputs, []
        for index, element in enumerate(ports.elements):
            value = self._outputs.get(index)
            if value is None or isinstance(value, Tensor):
                copies.append(tensors.read(value or conversion.blank(ports, index), element))
            else:
                copies.append(value if isinstance(value, Packed) else value.copy())
        return conversion.results_of(ports, copies, decode_strings)

    # Running.

    def infer(self, inputs: object, share: bool, decode_strings: bool) -> Results:
        control = self._control()
        try:
            call = self._begin(control, inputs, share)
            began = time.perf_counter()
            outputs = perform(self.slot, call, control)
            self._store(outputs, call, control, time.perf_counter() - began)
            return self._copy_results(decode_strings)
        except InferenceError as error:
            raise _explained(error, control) from error.__cause__
        finally:
            self._running.pop(control, None)

    def start(
        self,
        handle: object,
        inputs: object,
        share: bool,
        userdata: object,
        failed: Callable[[BaseException], object] | None = None,
    ) -> None:
        """The error of the run or its callback goes to `failed`, or else is raised by `wait`."""
        order, callback = self.order, self.callback
        job = Job(self.slot, self._control(), order)

        def done(outputs: Outputs, error: BaseException | None) -> None:
            took = time.perf_counter() - began
            if order is None:
                return conclude(outputs, error, took)
            job.conclude = lambda: conclude(outputs, error, took)
            job.ran.set()
            order.advance()

        def conclude(outputs: Outputs, error: BaseException | None, took: float) -> None:
            if job.finished.done:
                return  # its start was interrupted, and the request has moved on
            try:
                try:
                    if error is not None:
                        raise _explained(error, job.control)
                    self._store(outputs, call, job.control, took)
                finally:
                    job.thread = sync.get_ident()
                    self._running.pop(job.control, None)  # the callback may start the next run
                if callback is not None:
                    callback(handle, self)
            except BaseException as failure:
                if failed is None:
                    job.error = from_a_callback(failure)
                else:
                    failed(failure)
            finally:
                job.thread = None
                job.finished.set()

        try:
            call = self._begin(job.control, inputs, share)
            self.job, began = job, time.perf_counter()
            if userdata is not None:
                self.userdata = userdata
            if order is not None:
                order.join(job)
            background.submit(self.slot, call, job.control, done)
        except BaseException as error:
            self._running.pop(job.control, None)
            if self.job is job:
                job.control.stop("terminate")
                job.finished.set()
                job.ran.set()
                if order is not None:  # a job from another thread may be ready behind this one
                    sync.soon("job", order.advance)
            raise as_runtime_error(error) from error.__cause__

    def wait(self, timeout: float) -> bool:
        """Whether the latest run has finished, as has any that its callback started."""
        deadline = sync.deadline_in(timeout)
        while (job := self.job) is not None:
            if not job.wait(sync.remaining(deadline, timeout)):
                return False
            if job.error is not None:
                error, job.error = job.error, None
                raise error
            if self.job is job:
                return True
        return False

    def cancel(self) -> None:
        for control in list(self._running):
            control.stop("terminate")

    def invoke(self, method: str, *arguments: object) -> Any:
        if self.ending is not None:
            raise as_runtime_error(self.ending.error())
        self.check_idle()
        return invoke(self.slot, self._companion, method, *arguments)

    def _control(self) -> Control:
        return control_for(self.slot.current.model.timeout, self._companion)

    def _begin(self, control: Control, inputs: object, share: bool) -> Run:
        ports = self.ports.inputs
        given = conversion.gather(ports, inputs)
        self._forget_a_run_lost_in_a_fork()
        if self._companion is not None:
            self.states.before_run()
        self._running[control] = None
        if len(self._running) > 1:
            raise _busy()
        if not (given or self._inputs):
            return self._call(self.ports.warm_up())
        if len(given) < len(ports.natives):  # with none at all, the last run is repeated
            conversion.require(ports, [*given, *(self._bound if given else self._inputs)])
        for index, value in given.items():
            self._take(index, value, share)
        return self._call(self._inputs)

    def _call(self, inputs: dict[int, Input]) -> Run:
        if self.slot.current.model.in_worker:  # which can't reach a tensor's memory
            return self.ports.call(inputs, {})
        offers = {
            index: value.data
            for index, value in self._outputs.items()
            if isinstance(value, Tensor) and self.ports.outputs.elements[index] in VIEWABLE
        }
        return self.ports.call(inputs, offers)

    def _take(self, index: int, value: Tensor | Array | Packed, share: bool) -> None:
        """Write into the input's tensor if the caller holds that, as OpenVINO does."""
        if share or isinstance(value, Tensor):
            self._inputs[index] = value
            self._bound.discard(index)
            (self._shared.discard if isinstance(value, Tensor) else self._shared.add)(index)
        elif index not in self._bound or isinstance(held := self._inputs[index], Batch):
            self._bound.discard(index)
            self._inputs[index] = (
                tensors.copy_of(value) if isinstance(value, Packed) else value.copy()
            )
            self._shared.discard(index)
        elif index in self._shared and tuple(held.shape) != value.shape:
            self._inputs[index] = tensors.copy_of(value)  # the caller's array can't grow
            self._shared.discard(index)
        elif isinstance(held, Tensor):
            tensors.write(held, value)

    def _store(self, outputs: Outputs, call: Run, control: Control, took: float) -> None:
        if control.reason == "terminate":  # a cancel() that came too late still counts
            raise _explained(control.error(), control)
        self.latency = took * 1000
        offers = list(call.places.values()) if call.places else [None] * len(outputs)
        for index, value in enumerate(outputs):
            held = self._outputs.get(index)
            if not isinstance(held, Tensor):
                self._outputs[index] = value
            elif value is not offers[index]:
                tensors.write(held, value)

    def _forget_a_run_lost_in_a_fork(self) -> None:
        """Its thread stayed in the parent, so it never gives up its claim. `Job.wait` notices."""
        job = self.job
        if job is not None and job.control in self._running and job.wait(0):
            self._running.pop(job.control, None)


def _busy() -> SafeOrtError:
    message = "Infer Request is busy. Call wait() first, or give each thread a request of its own."
    return also(OwnershipError, message, "RuntimeError")


def _explained(error: BaseException, control: Control) -> BaseException:
    if control.reason == "terminate" and isinstance(error, InferenceError):
        return inference_error("Infer Request was canceled by its cancel().")
    return as_runtime_error(error)
