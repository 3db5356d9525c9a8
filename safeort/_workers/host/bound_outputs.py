"""Giving a worker the memory that a binding's outputs go to."""

from __future__ import annotations

from typing import NamedTuple

from numpy import ndarray

from safeort._model import values
from safeort._model.signature import ELEMENT_NUMBERS
from safeort._model.values import Array, Inputs, OnDevice, Place, Places, Pointer, Value
from safeort._workers.host.device_value import DeviceValue
from safeort._workers.host.request import Request, view_of
from safeort._workers.protocol import page
from safeort._workers.protocol.messages import Ref, Spot


class _HostTensor(NamedTuple):
    start: int
    end: int
    name: str
    is_output: bool
    array: Array


class BoundOutputs:
    """The worker writes straight into the caller's memory if that is shared and `direct` allows it.
    Otherwise it writes into a stand-in, which is then copied."""

    def __init__(self, request: Request, places: Places, feed: Inputs, *, direct: bool) -> None:
        self._request, self._direct = request, direct
        self.spots: dict[str, Spot | Ref | OnDevice | None] = dict.fromkeys(places)
        self.inputs: dict[str, Spot] = {}  # those that overlap an output
        self.copies: dict[str, tuple[Array, Array]] = {}  # the caller's array, and its stand-in
        for name, place in places.items():
            if isinstance(place, OnDevice):
                self.spots[name] = place
            elif isinstance(place, DeviceValue) and (ref := request.refer_to(place)):
                self.spots[name] = ref
                request.will_write(on_device=True)
        if places and (outputs := _host_tensors(places, is_output=True)):
            for group in _overlapping(outputs + _host_tensors(feed, is_output=False)):
                if any(tensor.is_output for tensor in group):
                    self._place(group)

    def _place(self, group: list[_HostTensor]) -> None:
        """Tensors that overlap in the caller's memory must overlap in the worker's too."""
        request, first = self._request, group[0].start // 64 * 64  # so that each stays aligned
        size = max(tensor.end for tensor in group) - first
        region = values.at_address(first, ELEMENT_NUMBERS["uint8"], (size,))
        assert isinstance(region, ndarray)
        stand_in, spot = None, request.find(region) if self._direct else None
        if spot is not None:
            request.will_write(on_device=False)
        elif (
            room := request.copy(region) if group[1:] else request.room((size,), region.dtype, size)
        ):
            stand_in, spot = room
        else:
            return
        for start, end, name, is_output, array in group:
            own = spot[0], spot[1] + start - first, array.shape, page.CODES[array.dtype]
            if not is_output:
                self.inputs[name] = own
                continue
            self.spots[name] = own
            if stand_in is not None:
                part = stand_in[start - first : end - first]
                self.copies[name] = array, part.view(array.dtype).reshape(array.shape)


def _host_tensors(named: Places | Inputs, *, is_output: bool) -> list[_HostTensor]:
    return [
        _HostTensor(extent[1], extent[2], name, is_output, array)
        for name, value in named.items()
        if (array := _as_array(value)) is not None and (extent := values.extent(array))
    ]


def _as_array(value: Place | Value) -> Array | None:
    """A tensor in the caller's memory that the worker could use as it is."""
    array = view_of(value) if type(value) is Pointer else value
    if type(array) is not ndarray or array.dtype not in page.CODES:
        return None
    return array if array.flags.c_contiguous else None


def _overlapping(tensors: list[_HostTensor]) -> list[list[_HostTensor]]:
    groups: list[list[_HostTensor]] = []
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.start):
        if tensor.start >= end:
            groups.append([])
        groups[-1].append(tensor)
        end = max(end, tensor.end)
    return groups
