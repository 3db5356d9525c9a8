"""A tensor that stays on a worker's device. It has the methods of onnxruntime's OrtValue."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safeort._base import forks, sync
from safeort._model import values
from safeort._model.signature import ELEMENT_NAMES
from safeort._model.values import Pointer, WorkerTensor
from safeort._workers.host.process import Process
from safeort._workers.protocol import messages
from safeort.errors import StaleHandleError, UnsupportedError, WorkerCrashedError

Touch = Callable[[messages.Body], list[object]]  # makes a request of its worker


class _Addresses:
    lock = sync.Lock()
    unused = WorkerTensor.FIRST_ADDRESS


forks.after_fork(lambda: setattr(_Addresses, "lock", sync.Lock()))


class DeviceValue(WorkerTensor):
    def __init__(
        self,
        process: Process,
        touch: Touch,
        number: int,
        element_type: int,
        shape: tuple[int, ...],
        device: str,
        address: int,
    ) -> None:
        self.process = process
        self.number = number
        self._host = forks.This.pid
        self._touch = touch
        self._element = ELEMENT_NAMES[element_type]
        self._element_type, self._shape = element_type, shape
        self._device, self._address = device, 0
        real = values.extent(Pointer(device, 0, element_type, shape, address))
        assert real is not None
        self.extent = (process, device), real[1], real[2]

    def check(self) -> None:
        forks.notice()
        if self.process.death is not None or self._host != forks.This.pid:
            gone = "has since ended" if self.process.death else "belongs to the parent process"
            raise StaleHandleError(
                f"This value was on the {self._device} device of a worker (pid {self.process.pid}) "
                f"that {gone}. Make it again from your own data, and bind the new one."
            )

    def _ask(self, body: messages.Body) -> list[object]:
        self.check()
        try:
            return self._touch(body)
        except WorkerCrashedError as error:
            if error._fault == "bystander":
                self.check()
            raise

    def numpy(self) -> Any:
        return self._ask(messages.Read(self.number))[0]

    def update_inplace(self, data: object) -> None:
        if isinstance(data, DeviceValue) and data.process is not self.process:
            data = data.numpy()  # before this worker's turn is taken, which the other may wait for
        self._ask(messages.Write(self.number, data))

    def data_ptr(self) -> int:
        """A made-up address, which is good for binding and for nothing else.

        The real one won't do, because another worker may have a value at the same address.
        """
        self.check()
        with _Addresses.lock:
            if not self._address:
                self._address = _Addresses.unused
                _Addresses.unused += values.byte_size(self._element_type, self._shape) + 4096
        return self._address

    def is_tensor(self) -> bool:
        return True

    def device_name(self) -> str:
        return self._device

    def shape(self) -> list[int]:
        return list(self._shape)

    def element_type(self) -> int:
        return self._element_type

    def data_type(self) -> str:
        return f"tensor({self._element})"

    def __dlpack_device__(self, **_: object) -> object:
        raise UnsupportedError(
            "This value is in a worker, so DLPack can't share it. Copy it with numpy()."
        )

    __dlpack__ = __dlpack_device__
