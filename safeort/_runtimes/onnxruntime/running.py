"""A model loaded in onnxruntime.

For speed, runs go below onnxruntime's Python layer where they can. These are that layer's checks,
and where each is kept:

- Every required input is present: `Feeds`.
- A value on a device belongs to this session, or to its context: `locality`, with `_owns`.
- A binding belongs to this session: each backend makes its own.
- Graph capture needs one binding with fixed values on the device: on an accelerator a binding goes
  through the layer, and on WebGPU so does `run`.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from numpy import ndarray

from safeort._base import sync, vendors
from safeort._base.control import Control, commandeered
from safeort._base.raw_errors import also, translate
from safeort._model import values
from safeort._model.providers import DRIVERLESS, traits
from safeort._model.signature import (
    ModelMetadata,
    Placement,
    Port,
    Signature,
    element_of,
    lenient,
)
from safeort._model.values import (
    SMALL,
    Feed,
    Inputs,
    Packed,
    Places,
    Pointer,
    Value,
)
from safeort._runtimes import failures, locality, serialized
from safeort._runtimes.companions import Companions
from safeort._runtimes.feeds import Feeds
from safeort._runtimes.onnxruntime import methods, native_options
from safeort._runtimes.onnxruntime.native_binding import NativeBinding
from safeort._runtimes.onnxruntime.native_types import RunOptions
from safeort._runtimes.protocol import Backend
from safeort._system import native
from safeort.errors import InvalidInputError, SafeOrtError, UnsupportedError

T = TypeVar("T")

_MISFIT = re.compile(
    "shape verification failed|provided for output|Unexpected output data type"
    "|(dimensions|rank) for output|pre-allocated output"
)

_known_natives: set[type] = set()  # classes of native session that have taken our arguments


class _Commandeered:
    times = 0  # how often a close has set `terminate` on a caller's raw RunOptions, to stop a run


class OnnxRuntimeBackend(Backend):
    """Native objects live in attributes only, never in the locals of a frame that can raise: an
    exception that the caller keeps would keep them alive after `close`."""

    def __init__(self, session: Any, device: str, keep: ExitStack) -> None:
        self._session = session
        self._keep = keep  # memory that the session points into
        self._run = _fastest_run(session)
        # For plain runs: faster than None, and cancellable.
        self._shared = native_options.run_options(None)
        self._quiet = native_options.run_options(None, quiet=True)
        self._closing = Control()
        self._on_cpu = set(session.get_providers()) <= set(DRIVERLESS)
        this = weakref.proxy(self)  # a cycle would keep the session until the collector runs
        self._reach = locality.Reach(session.get_providers(), lambda value: this._owns(value))
        # The native options of the other runs in flight, and those that such runs have left clean.
        self._private: dict[Control, RunOptions] = {}
        self._spares: list[tuple[RunOptions, Callable[[], object]]] = []
        self._bindings: Companions[NativeBinding] = Companions()
        meta = session.get_modelmeta()
        self.signature = Signature(
            _ports(session.get_inputs()),
            _ports(session.get_outputs()),
            _ports(session.get_overridable_initializers()),
            {field: lenient(meta, field) for field in vars(ModelMetadata())},
        )
        configured = session.get_provider_options()
        self.placement = Placement(
            device, {name: dict(configured.get(name, {})) for name in session.get_providers()}
        )
        self._feeds = Feeds(self.signature)
        self._check = self._feeds.check
        self._all = self._feeds.output_names
        self._dtypes, self._count = self._feeds.dtypes, len(self.signature.inputs)
        self._unbindable = {
            port.name
            for port in self.signature.inputs + self.signature.outputs
            if element_of(port.type) in (None, "string")
        }
        # WebGPU's binding uploads an input outside the run, and computes on old memory if that
        # fails. So unless a provider is known to check, a binding is used only where it must be.
        rows = map(traits, session.get_providers())
        self._checks_uploads = all(row.on_cpu or row.checks_uploads for row in rows)
        self._sparse = {port.name for port in self.signature.outputs if "sparse" in port.type}
        given = {size for port in self.signature.inputs for size in port.shape if size}
        self._irregular = {  # whose shapes may change though the inputs' don't
            port.name
            for port in self.signature.outputs
            if not port.shape or any(type(n) is not int and n not in given for n in port.shape)
        }
        # Some versions return the caller's own array for an input that is also an output.
        fed = self.signature.inputs + self.signature.overridable
        passthrough = {port.name for port in fed} & set(self._all)
        self._copy_limit = float("inf") if passthrough else SMALL

    def run(self, names: Sequence[str] | None, feed: Feed, control: Control | None) -> list[Value]:
        # The quick half of Feeds.check, spelled out: each call is 3% of a tiny run.
        checked: Any = feed
        dtypes = self._dtypes
        if type(feed) is dict and len(feed) == self._count:
            for name in feed:
                value = feed[name]
                if type(value) is not ndarray or dtypes.get(name) is not value.dtype:
                    checked = self._check(feed)
                    break
        else:
            checked = self._check(feed)
        if names is None:
            names = self._all
        elif type(names) is not list or not names:
            names = self._feeds.check_output_names(names)
        try:
            given = checked if checked is feed else _for_run(self._localized(checked))
            if control is None:
                results: list[Value] = self._run(names, given, self._shared)
            else:
                results = self._controlled(control, self._run, names, given)
        except Exception as error:
            raise self._failure(error, names, checked, control)  # noqa: B904 - it has its cause
        index = 0
        for result in results:
            if type(result) is not ndarray:
                results[index] = _own(result)
            elif result.nbytes <= self._copy_limit:
                results[index] = result.copy()
            index += 1  # noqa: SIM113 - enumerate() costs 2% of a tiny run
        return results

    def run_into(self, outputs: Places, feed: Feed, control: Control | None) -> Sequence[Value]:
        binding = control and control.companion and self._bindings.find(control.companion)
        if control and binding and binding.settled(outputs, feed):
            try:
                if control.plain:
                    return self._rerun(control, self._quiet if control.quiet else self._shared)
                return self._controlled(control, self._rerun, control)
            except Exception as error:
                raise self._bound_failure(error, outputs, self._check(feed), control)  # noqa: B904
        checked = self._check(feed)
        names = self._feeds.check_output_names(list(outputs))
        bindable = not self._unbindable or self._unbindable.isdisjoint((*checked, *names))
        if not bindable and self._sparse.isdisjoint(names):
            return self.run(names, feed, control)  # a native binding takes numeric tensors only
        control = control or Control()
        local = checked if checked is feed else self._localized(checked)
        for name, place in outputs.items():
            if place is not None and type(place) is not ndarray and not self._reach.holds(place):
                outputs = outputs | {name: locality.destination(name, place, self._reach)}
        if bindable and self._needs_a_binding(outputs, local, control):
            try:
                return self._controlled(control, self._bound, outputs, local, control, feed)
            except Exception as error:
                raise self._bound_failure(error, outputs, local, control)  # noqa: B904
        if control.companion is not None:
            self._bindings.drop(control.companion)  # or it would keep what was last bound
        try:
            return self._controlled(control, self._unbound, outputs, local)
        except Exception as error:
            raise self._failure(error, names, local, control)  # noqa: B904 - it has its cause

    def _localized(self, feed: Inputs) -> Inputs:
        return {
            name: value if type(value) is ndarray else locality.localize(name, value, self._reach)
            for name, value in feed.items()
        }

    def _owns(self, value: object) -> bool:
        """The check that onnxruntime's Python layer makes, from version 1.25."""
        try:
            getattr(self._session, "_validate_ortvalue_ownership", len)([value])
        except ValueError:
            return False
        return True

    def _bound_failure(
        self, error: Exception, outputs: Places, feed: Inputs, control: Control
    ) -> SafeOrtError:
        failure = self._failure(error, list(outputs), feed, control)
        if _MISFIT.search(str(error)):
            message = f"An output doesn't fit the value that is bound to it: {error}"
            return translate(InvalidInputError, message, error)
        failure._spent = values.overlap(feed.values(), outputs.values())
        return failure

    def _binding_for(self, control: Control) -> NativeBinding:
        if control.companion is None:
            return self._new_binding()
        return self._bindings.of(control.companion, self._new_binding)

    def _new_binding(self) -> NativeBinding:
        return NativeBinding(
            self._session,
            on_cpu=self._on_cpu,
            native=self._run != self._session.run,
            captures=self.placement.captures,
            irregular=self._irregular,
            copy_limit=self._copy_limit,
            keep=self._guard,
        )

    def _guard(self, native: T) -> T:
        return native if self.placement.concurrent else serialized.guard(native)

    def _rerun(self, control: Control, run_options: RunOptions) -> Sequence[Value]:
        return self._binding_for(control).run_again(run_options)

    def _bound(
        self, outputs: Places, feed: Inputs, control: Control, given: Feed, run_options: RunOptions
    ) -> list[Value]:
        lasting = given if control.companion else None
        return self._binding_for(control).run(outputs, feed, lasting, run_options)

    def _needs_a_binding(self, outputs: Places, feed: Inputs, control: Control) -> bool:
        if self.placement.captures or _reaches_a_device(outputs, feed):
            return True
        placed = any(place is not None for place in outputs.values())
        return self._checks_uploads and (placed or control.companion is not None)

    def _unbound(self, outputs: Places, feed: Inputs, run_options: RunOptions) -> list[Value]:
        natives = {name: native_options.native_value(v) for name, v in _for_run(feed).items()}
        results = list(map(self._content, self._run_values(list(outputs), natives, run_options)))
        if not values.fill(outputs.values(), results):
            return results
        pairs: Iterable[tuple[Any, Value]] = zip(outputs.values(), results, strict=True)
        return [result if place is None else place for place, result in pairs]

    def _run_values(self, names: list[str], feed: dict[str, Any], run_options: RunOptions) -> Any:
        if self._run == self._session.run:
            return self._session.run_with_ort_values(names, feed, run_options)
        natives = {name: value._get_c_value() for name, value in feed.items()}
        vector = self._session._sess.run_with_ort_values(natives, names, run_options)
        # By index, since iterating ends with a C++ exception, which takes longer than a small run.
        wrap = vendors.onnxruntime_wrappers().OrtValue
        return [wrap(vector[index]) for index in range(len(vector))]

    def _content(self, native: object) -> Value:
        result: Value = values.content_of(native, keep_alive=False)  # a view would keep the session
        if result is native:
            return self._guard(result)
        if isinstance(result, ndarray) and result.nbytes <= self._copy_limit:
            return result.copy()
        return result

    def _controlled(self, control: Control, call: Callable[..., T], *given: object) -> T:
        if control.raw is not None:
            return self._with_callers_options(control, call, *given)
        ordinary = control.options is None and not control.quiet
        try:
            run_options, stop = (self._spares if ordinary else []).pop()
        except IndexError:
            run_options = native_options.run_options(control.options, quiet=control.quiet)
            stop = functools.partial(setattr, run_options, "terminate", True)
        try:
            self._private[control] = run_options
            if self._closing.reason is not None:
                self._closing.check()
            result = control.guard(stop, call, *given, run_options)
        finally:
            self._private.pop(control, None)
        if ordinary and control.reason is None:  # so only a close can have set `terminate`
            self._spares.append((run_options, stop))
        return result

    def _with_callers_options(self, control: Control, call: Callable[..., T], *given: object) -> T:
        """Their `terminate` is the only way to cancel the run, and other sessions may share it. So
        a run that was stopped for another session's sake is made again."""
        raw = control.raw
        while True:
            times = _Commandeered.times
            try:
                self._private[control] = raw
                self._closing.check()
                return call(*given, raw)
            except Exception as error:
                hit = id(raw) in commandeered or times != _Commandeered.times
                if self._closing.reason or not hit or "terminate flag" not in str(error):
                    raise
            finally:
                self._private.pop(control, None)
                self._give_back(raw)
            while id(raw) in commandeered and not self._closing.reason:
                sync.sleep(0.001)
            control.check()

    def _give_back(self, raw: RunOptions) -> None:
        users = self._private.copy().values()
        if commandeered.get(id(raw)) is self and not any(other is raw for other in users):
            raw.terminate = False
            commandeered.pop(id(raw), None)

    def _failure(
        self, error: Exception, names: Sequence[str], feed: Inputs, control: Control | None
    ) -> SafeOrtError:
        if failure := failures.already_explained(error, self._closing, control):
            return failure
        self._feeds.check_output_names(names)
        self._feeds.check_shapes(feed)
        if "No corresponding Numpy type" in str(error):
            message = f"{error}: read such outputs with run_with_ort_values."
            return translate(UnsupportedError, message, error)
        if type(error).__name__ == "InvalidArgument":
            return translate(InvalidInputError, failures.describe(error), error)
        return failures.run_failure(error, self.placement.device)

    def call(self, method: str, arguments: tuple[object, ...], control: Control | None) -> object:
        return methods.call(self._session, method, arguments, self._guard)

    def cancel(self) -> None:
        self._closing.stop("closed")
        self._shared.terminate = self._quiet.terminate = True
        for control, run_options in self._private.copy().items():
            if control.raw is None:
                run_options.terminate = True
            elif not run_options.terminate:
                commandeered[id(run_options)] = self
                _Commandeered.times += 1
                run_options.terminate = True
                self._give_back(run_options)  # if that run has left meanwhile

    def close(self, wait: bool) -> None:
        for binding in self._bindings.all():
            binding.close()
        self._bindings.clear()
        self._run = self._session = None
        if not self.placement.concurrent:
            serialized.free_dropped()  # the bindings hold the session, which must go before `_keep`
        self._keep.close()
        native.trim_heap()

    def after_fork(self, busy: bool) -> bool:
        # Its destructor joins threads that aren't here.
        native.leak(self._session, self._keep, self._bindings.all())
        return False


def _fastest_run(session: Any) -> Any:
    """The native `run` under onnxruntime's Python layer, if it is there and takes our arguments."""
    if "WebGpuExecutionProvider" in session.get_providers():
        return session.run  # whose checks for graph capture we don't repeat
    kind = type(getattr(session, "_sess", None))
    try:
        if kind not in _known_natives:
            session._sess.run(["no such output \0"], {}, native_options.run_options(None))
    except Exception as error:
        if type(error).__name__ == "InvalidArgument":
            _known_natives.add(kind)
    return session._sess.run if kind in _known_natives else session.run


def _ports(arguments: Any) -> tuple[Port, ...]:
    return tuple(
        Port(lenient(each, "name"), each.type, tuple(lenient(each, "shape"))) for each in arguments
    )


def _for_run(feed: Inputs) -> Inputs:
    given = dict(feed)
    for name, value in feed.items():
        if isinstance(value, Pointer):
            if value.device_type != "cpu":
                message = f"{name!r} is on a device, which needs numeric tensors all round."
                raise also(InvalidInputError, message, "RuntimeError")
            value = given[name] = values.at_address(value.address, value.element_type, value.shape)
        if isinstance(value, Packed):
            given[name] = native_options.native_value(value)
    return given


def _reaches_a_device(outputs: Places, feed: Inputs) -> bool:
    """Only a binding can leave an output on a device, or take an input by its address there."""
    given = (*feed.values(), *outputs.values())
    if any(type(value) is Pointer and value.device_type != "cpu" for value in given):
        return True
    return not all(isinstance(p, ndarray | Packed | Pointer | None) for p in outputs.values())


def _own(result: Value) -> Value:
    """A small array is copied, so that keeping it doesn't keep the session's arena."""
    if type(result) is list:
        return [_own(item) for item in result]
    return result.copy() if type(result) is ndarray and result.nbytes <= SMALL else result
