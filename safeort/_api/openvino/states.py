"""The variables of a stateful model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safeort._api.openvino.base import invalid
from safeort._api.openvino.native import Tensor
from safeort._model import values
from safeort._runtimes.openvino import tensors


class States:
    """The variables that one request sees. `invoke` calls a method of the native request.

    OpenVINO lets a program write into a variable's tensor. The real one may be in a worker, so the
    program is lent a copy, and any change to that is written back before the next run.
    """

    def __init__(self, invoke: Callable[..., Any]) -> None:
        self._invoke = invoke
        self._lent: dict[str, tuple[Tensor, bytes]] = {}  # each with the bytes that it began with
        # Whether each has been reset since the last run. None stands for all the others.
        self._initial: dict[str | None, bool] = {None: True}

    def query(self, owner: object) -> list[VariableState]:
        return [VariableState(self, name, owner) for name in self._invoke("query_state")]

    def get(self, name: str) -> Tensor:
        if name not in self._lent:
            tensor = tensors.copy_of(self._invoke("get_state", name))
            self._lent[name] = tensor, _content(tensor)
        return self._lent[name][0]

    def set(self, name: str, tensor: Tensor) -> None:
        value = tensors.read(tensor)
        self._invoke("set_state", name, value)
        self._initial[name] = False
        if name in self._lent:  # which goes on standing for the variable
            tensors.write(lent := self._lent[name][0], value)
            self._lent[name] = lent, _content(lent)

    def reset(self, name: str | None = None) -> None:
        self._invoke(*["reset_state"] if name is None else ["reset_variable", name])
        if name is None:
            self._lent, self._initial = {}, {None: True}
        else:
            self._lent.pop(name, None)
            self._initial[name] = True

    def before_run(self) -> None:
        """As in OpenVINO, a variable that is still to take its initial value ignores writes."""
        lent, initial, self._lent, self._initial = self._lent, self._initial, {}, {}
        for name, (tensor, before) in lent.items():
            if not initial.get(name, None in initial) and _content(tensor) != before:
                self._invoke("set_state", name, tensors.read(tensor))


def _content(tensor: Tensor) -> bytes:
    return values.bytes_of(tensor.data).tobytes()


class VariableState:
    """One variable, as one request sees it."""

    def __init__(self, states: States, name: str, owner: object) -> None:
        self._states = states
        self._owner = owner  # kept open
        self.name = name

    def reset(self) -> None:
        """Go back to the initial value."""
        self._states.reset(self.name)

    @property
    def state(self) -> Any:
        """The value, as an `openvino.Tensor`. The next run sees what you write into it."""
        return self._states.get(self.name)

    @state.setter
    def state(self, tensor: object) -> None:
        if not isinstance(tensor, Tensor):
            kind = type(tensor).__name__
            raise invalid(f"A state is an openvino.Tensor, not {kind}.", "TypeError")
        self._states.set(self.name, tensor)

    def __repr__(self) -> str:
        return f"<safeort.VariableState {self.name!r}>"
