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
        self.lent: dict[str, tuple[Tensor, bytes]] = {}  # each with the bytes that it began with

    def query(self, owner: object) -> list[VariableState]:
        return [VariableState(self, name, owner) for name in self._invoke("query_state")]

    def get(self, name: str) -> Tensor:
        if name not in self.lent:
            tensor = tensors.copy_of(self._invoke("get_state", name))
            self.lent[name] = tensor, _content(tensor)
        return self.lent[name][0]

    def set(self, name: str, tensor: Tensor) -> None:
        self._invoke("set_state", name, tensors.read(tensor))
        self.lent.pop(name, None)

    def reset(self, name: str | None = None) -> None:
        self._invoke(*["reset_state"] if name is None else ["reset_variable", name])
        self.lent = {other: lent for other, lent in self.lent.items() if name not in (None, other)}

    def write_back(self) -> None:
        for name, (tensor, before) in list(self.lent.items()):
            if _content(tensor) != before:
                self.set(name, tensor)
        self.lent = {}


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
