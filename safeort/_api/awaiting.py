"""A result that a thread delivers to a task, under asyncio or trio."""

from __future__ import annotations

import contextlib
import math
import sys
from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any


class Pending(ABC):
    """Made by the task that will wait for it. Only `settle` may be called from another thread."""

    def __init__(self) -> None:
        self._outcome: list[tuple[object, BaseException | None]] = []

    def settle(self, result: object, error: BaseException | None) -> None:
        self._outcome.append((result, error))
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._wake()

    async def result(self) -> Any:
        await self.wait(None)
        result, error = self._outcome.pop()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # or this frame and the traceback would keep each other

    @abstractmethod
    async def wait(self, timeout: float | None) -> None:
        """Until it is settled, or `timeout` has passed."""

    @abstractmethod
    def _wake(self) -> None: ...


class _Asyncio(Pending):
    def __init__(self) -> None:
        import asyncio

        super().__init__()
        self._loop, self._event = asyncio.get_running_loop(), asyncio.Event()

    async def wait(self, timeout: float | None) -> None:
        import asyncio

        with contextlib.suppress(TimeoutError):
            async with contextlib.nullcontext() if timeout is None else asyncio.timeout(timeout):
                await self._event.wait()

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._event.set)


class _Trio(Pending):
    def __init__(self, trio: ModuleType) -> None:
        super().__init__()
        self._trio, self._token = trio, trio.lowlevel.current_trio_token()
        self._event = trio.Event()

    async def wait(self, timeout: float | None) -> None:
        with self._trio.move_on_after(math.inf if timeout is None else timeout):
            await self._event.wait()

    def _wake(self) -> None:
        self._token.run_sync_soon(self._event.set)


def pending() -> Pending:
    """For whichever library runs the calling task. Either may be a guest in the other's loop."""
    if (trio := sys.modules.get("trio")) is not None and not _in_asyncio_task():
        with contextlib.suppress(RuntimeError):  # trio is imported, but isn't running here
            return _Trio(trio)
    return _Asyncio()


def _in_asyncio_task() -> bool:
    try:
        return sys.modules["asyncio"].current_task() is not None
    except (KeyError, RuntimeError):
        return False
