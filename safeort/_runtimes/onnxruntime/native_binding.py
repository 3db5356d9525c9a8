"""One of onnxruntime's IOBindings, kept from run to run. Only what has changed is bound again.

That is what makes a bound run cheap, and graph capture depends on it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy import ndarray

from safeort._base import sync, vendors
from safeort._model import values
from safeort._model.values import (
    SMALL,
    Array,
    Feed,
    Inputs,
    OnDevice,
    Packed,
    Place,
    Places,
    Pointer,
    Value,
)
from safeort._runtimes.onnxruntime.native_options import cpu_device, native_value
from safeort._runtimes.onnxruntime.native_types import RunOptions

_NOTHING = object()
_FILLED = ndarray, Pointer, Packed  # the places that a result must end up in
_FRESH = OnDevice, Packed


class NativeBinding:
    """One caller uses it at a time. Its results may be fetched, and it closed, from any thread.

    `keep` is given the raw binding, and each value that a run leaves on a device. `native` says
    that the objects under onnxruntime's Python layer are as we know them. The `irregular` outputs
    get new memory for each run, since their shapes may change.
    """

    def __init__(
        self,
        session: Any,
        *,
        on_cpu: bool,
        native: bool,
        captures: bool,
        irregular: set[str],
        copy_limit: float,
        keep: Callable[[Any], Any],
    ) -> None:
        self._binding = keep(session.io_binding())
        # On the CPU that layer checks nothing, and costs more than a small run.
        self._native = native and on_cpu and hasattr(self._binding, "_iobinding")
        self._session = session._sess if self._native else session
        self._direct = self._binding._iobinding if self._native else self._binding
        self._cpu = cpu_device()
        self._wrap = vendors.onnxruntime_core().OrtValue.ortvalue_from_numpy
        self._on_cpu, self._captures, self._copy_limit = on_cpu, captures, copy_limit
        self._keep, self._irregular = keep, irregular
        self._inputs: dict[str, object] = {}  # as they are bound, each with what keeps it alive
        self._outputs: dict[str, Any] = {}
        self._natives: dict[tuple[bool, str], object] = {}
        self._addresses: dict[str, int] = {}  # of the outputs that have a place
        self._settled: tuple[object, object] | None = None  # the arguments that need no binding
        self._handed_out = False  # some output's memory is the caller's now
        # Until it is bound again, an output keeps its memory. These are the views of all that have
        # no place, by position, if each is small enough to be copied.
        self._views: dict[int, Array] | None = None
        self._latest: weakref.ref[Results] | None = None
        self._lock = sync.Lock()

    def settled(self, outputs: object, feed: object) -> bool:
        """Whether these very dicts are bound, and can be run with no more work."""
        settled = self._settled
        return settled is not None and settled[0] is outputs and settled[1] is feed

    def run_again(self, run_options: RunOptions) -> Sequence[Value]:
        with self._lock:
            settled, self._settled = self._settled, None
            if self._handed_out:
                self._bind_outputs(dict(self._outputs))
            self._execute(run_options)
            self._settled = settled
            results = Results(self)
            self._latest = weakref.ref(results)
        return results

    def run(
        self, outputs: Places, feed: Inputs, given: Feed | None, run_options: RunOptions
    ) -> list[Value]:
        """`given` is the caller's own feed, if it will be passed again, and `feed` that checked."""
        with self._lock:
            self._settled = self._latest = None
            lasting = self._bind_inputs(feed, given)
            self._bind_outputs(outputs)
            self._execute(run_options)
            results = self._fetch()
            pairs = zip(results, outputs.values(), strict=True) if given is not None else None
            lasting &= not any(_is_fresh(outputs[n]) for n in self._irregular if n in outputs)
            if lasting and pairs and all(r is p or not isinstance(p, _FILLED) for r, p in pairs):
                self._settled = outputs, given
            return results

    def _execute(self, run_options: RunOptions) -> None:
        if not self._on_cpu:
            self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._direct, run_options)
        if not self._on_cpu:
            self._binding.synchronize_outputs()

    def _bind_inputs(self, feed: Inputs, given: Feed | None) -> bool:
        """Returns whether the binding will see later changes to all of them."""
        binding, bound, lasting = self._binding, self._inputs, True
        if bound and bound.keys() != feed.keys():
            binding.clear_binding_inputs()
            bound.clear()
        once = self._native and given is None  # so there is nothing to compare or to keep up
        for name, value in feed.items():
            if once and _contiguous(value):
                self._direct.bind_input(name, value)
                bound[name] = value
                continue
            live = self._is_live(value)
            if lasting and not (live and given is feed):
                lasting = live and given is not None and _unconverted(value, given[name])
            if live and _same(bound.get(name, _NOTHING), value):
                continue
            bound[name] = _NOTHING
            if self._native and _contiguous(value):
                self._direct.bind_input(name, value)  # which points into it
            elif isinstance(value, Pointer):
                binding.bind_input(name, *value[:3], list(value.shape), value.address)
            else:
                native = self._natives[True, name] = native_value(value)
                binding.bind_ortvalue_input(name, native)
            bound[name] = value
        return lasting

    def _is_live(self, value: object) -> bool:
        """False for what is copied as it is bound, as host memory is for an accelerator."""
        if isinstance(value, ndarray):
            return self._on_cpu and value.flags.c_contiguous
        if isinstance(value, Pointer):
            return self._on_cpu or value.device_type != "cpu"
        return not isinstance(value, Packed)

    def _bind_outputs(self, outputs: Places) -> None:
        binding, bound, self._handed_out, self._views = self._binding, self._outputs, False, None
        if bound and list(bound) != list(outputs):
            binding.clear_binding_outputs()
            bound.clear()
        for name, place in outputs.items():
            if self._native and bound.get(name) is not place and _contiguous(place):
                bound[name] = _NOTHING
                native = self._natives[False, name] = self._wrap(place, self._cpu)
                self._direct.bind_ortvalue_output(name, native)
                bound[name], self._addresses[name] = place, native.data_ptr()
                continue
            fresh = _is_fresh(place)
            if _same(bound.get(name, _NOTHING), place) and (self._captures or not fresh):
                bound[name] = place  # callers know a result by its identity
                continue
            bound[name] = _NOTHING
            self._addresses.pop(name, None)
            if place is None and self._native:
                self._direct.bind_output(name, self._cpu)
            elif isinstance(place, Pointer):
                binding.bind_output(name, *place[:3], list(place.shape), place.address)
                self._addresses[name] = place.address
            elif fresh:
                binding.bind_output(name, *(place if isinstance(place, OnDevice) else ()))
            else:
                native = self._natives[False, name] = native_value(place)
                binding.bind_ortvalue_output(name, native)
                self._addresses[name] = native.data_ptr()
            bound[name] = place

    def _fetch(self) -> list[Value]:
        if self._views is not None:
            again: list[Value] = list(self._outputs.values())
            for index, view in self._views.items():
                again[index] = view.copy()
            return again
        results: list[Value] = []
        natives, addresses, views = self._direct.get_outputs(), self._addresses, {}
        for index, (name, place) in enumerate(self._outputs.items()):
            # An output that is also an input comes back as that input, whatever was bound to it.
            if name in addresses and (
                name not in self._inputs or addresses[name] == natives[index].data_ptr()
            ):
                results.append(place)
                continue
            native = natives[index]
            result = values.content_of(native, keep_alive=False)  # a view would keep the session
            if isinstance(result, ndarray) and result.nbytes <= self._copy_limit:
                if self._settled and result.ctypes.data == native.data_ptr():
                    views[index] = result
                result = result.copy()
            else:
                self._handed_out = True
            if result is native:
                wrap = vendors.onnxruntime_wrappers().OrtValue
                result = self._keep(wrap(native) if self._native else native)
            results.append(result)
        # A larger limit means that some output is an input, which a run replaces and doesn't fill.
        if self._on_cpu and self._irregular.isdisjoint(self._outputs) and self._copy_limit <= SMALL:
            self._views = views if views and len(views) + len(addresses) == len(results) else None
        return results

    def fetch(self, results: Results) -> list[Value]:
        with self._lock:
            if results.fetched is None:
                results.fetched = self._fetch()
            return results.fetched

    def close(self) -> None:
        """Results that nobody has read yet outlive the backend."""
        with self._lock:
            if self._latest and (latest := self._latest()) is not None and latest.fetched is None:
                latest.fetched = self._fetch()
            self._latest = self._settled = self._binding = self._direct = self._session = None
            self._views = None
            self._natives = {}


class Results(Sequence[Value]):
    """The results of a binding's latest run, which cost nothing unless they are read."""

    def __init__(self, binding: NativeBinding) -> None:
        self._binding = binding
        self.fetched: list[Value] | None = None

    def __getitem__(self, index: Any) -> Any:
        return self._binding.fetch(self)[index]

    def __iter__(self) -> Iterator[Value]:
        return iter(self._binding.fetch(self))

    def __len__(self) -> int:
        return len(self._binding.fetch(self))


def _unconverted(checked: Value, given: object) -> bool:
    given = getattr(given, "_safeort_content", given)
    if checked is given or not isinstance(checked, ndarray):
        return True
    return isinstance(given, ndarray) and bool(checked.ctypes.data == given.ctypes.data)


def _contiguous(value: object) -> bool:
    return type(value) is ndarray and value.flags.c_contiguous


def _is_fresh(place: Place) -> bool:
    """Whether the runtime allocates this output."""
    return place is None or isinstance(place, _FRESH)


def _same(old: object, new: object) -> bool:
    return old is new or (
        type(old) is type(new) and type(new) in (Pointer, OnDevice) and old == new
    )
