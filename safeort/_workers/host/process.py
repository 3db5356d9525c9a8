"""A worker's process as its host sees it: its start, its output and its end."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any, Self

from safeort._base import sync
from safeort._base.control import Control
from safeort._base.faults import Fault
from safeort._base.logs import log
from safeort._crash import Collector
from safeort._model.files import staging
from safeort._model.recipe import PoolSettings
from safeort._system import processes
from safeort._workers.host import leftovers, turns
from safeort._workers.host.call_info import LaneStatus, Owner
from safeort._workers.host.death import Death, faulting_thread
from safeort._workers.host.memory.arena import Arena
from safeort._workers.host.memory.ledger import Entry, Ledger
from safeort._workers.launch import Launch
from safeort._workers.protocol import codec, messages, page
from safeort.errors import WorkerCrashedError

_TAIL = 8 << 10
_LEVELS = {"V": "debug", "I": "info", "W": "warning", "E": "error", "F": "critical"}


class Process:
    """`on_death` is called once, on any thread, before any caller learns of the death."""

    def __init__(self, arena: Arena, on_death: Callable[[Self], object]) -> None:
        self.pid = 0
        self.launched = False  # there may be a process, even if `pid` is not yet known
        self.arena = arena
        self.turns = turns.Turns()
        self.death: Death | None = None
        self.dying = False  # its death is certain, but not yet described
        self.ended = sync.Latch()
        self.exited = sync.Latch()  # which can be much later: a driver may hold it in the kernel
        self._on_death: Callable[[Any], object] = on_death
        self._fate = sync.Once()
        self._outbox = sync.Queue[object]()
        self.post = self._outbox.put  # a message for the control channel
        self.ledger = Ledger(self.post)
        self.lanes: dict[LaneStatus, None] = {}
        self.started = False  # it has answered
        self.served = False  # a run
        self.stateful: set[int] = set()  # the models whose state it keeps
        self._tail = b""

    # Starting.

    def start(self, launch: Launch, settings: PoolSettings, first: messages.Start) -> None:
        """Returns as soon as there is a process. Raises OSError or RuntimeError if none can be."""
        spawned, failures = sync.Latch(), list[Exception]()
        self.post(first)
        sync.start_thread("worker", self._attend, launch, settings, spawned, failures)
        spawned.wait(math.inf)
        if failures:
            raise failures.pop()

    def _attend(
        self, launch: Launch, settings: PoolSettings, spawned: sync.Latch, failures: list[Exception]
    ) -> None:
        """On a thread of its own, where no interrupt can lose a pid or a descriptor."""
        self.launched, writer = True, None
        try:
            self._collector = collector = Collector(settings.dump_dir)
            self.child = child = processes.Child()
            config = {"link": child.link, "evidence": collector.config, "low": settings.low}
            variables = launch.environment(dict(settings.variables), **config)
            child.spawn(launch.command, variables, collector.file)
            self.pid = child.pid
            collector.attach(self.pid)
            writer = sync.start_thread("writer", self._deliver)
        except Exception as error:
            failures.append(error)
            self.end()
        finally:
            spawned.set()
        try:
            if self.pid:
                self._see_out(writer)
                leftovers.remove(self.pid, variables)
        finally:
            self.exited.set()

    def _see_out(self, writer: sync.Thread | None) -> None:
        if self.death is not None:  # before there was a child to kill
            self.child.kill()
        self._listen()
        code = self.child.wait()
        self.dying = True
        if self.child.cut_off():
            self.end()
        elif self.death is None:
            self.condemn(processes.exit_reason(code), code)
        if any(lane.info and lane.info.phase == "load" for lane in list(self.lanes)):
            staging.sweep(self.pid)
        self.post(None)
        sync.join(writer, 1)
        self.close_lanes()
        self.ledger.clear()
        self.child.dispose()
        self._collector.close()

    def _listen(self) -> None:
        """Keep the end of the worker's output, and pass its lines to the logger."""
        rest = b""
        while chunk := self.child.read_output():
            self._tail = (self._tail + chunk)[-_TAIL:]
            *lines, rest = (rest[-_TAIL:] + chunk).split(b"\n")
            for line in lines:
                # onnxruntime colours its lines, and on Windows writes them in UTF-16.
                text = re.sub(rb"\x1b\[[\d;]*m", b"", line.replace(b"\0", b"")).strip()
                tag = re.search(rb"\[([VIWEF]):", text)
                if text:
                    level = _LEVELS[tag[1].decode()] if tag else "info"
                    log(level, f"worker {self.pid}: {text.decode(errors='replace')}")

    def _deliver(self) -> None:
        """The one writer of the control channel, so that posting never blocks."""
        with contextlib.suppress(EOFError, OSError):
            while (message := self._outbox.get()) is not None:
                if isinstance(message, Entry):
                    self.ledger.remove(message)
                    message = messages.Forget(message.number)
                frame, files = codec.encode(0, message)
                while frame and self.death is None:
                    frame = frame[self.child.control.send(frame, files) :]
                del message, files
        if self.death is None and not self.ended.wait(1) and not self.dying:
            self.end()  # the application has closed the channel

    def close_lanes(self) -> None:
        self.lanes = {}

    def check(self, owner: Owner, control: Control | None, lane: int = 0) -> None:
        """Raise if a call can't go on."""
        owner.closing.check()
        if self.death is not None and self.ended.wait(math.inf):
            raise self.death.for_caller(lane, owner)
        if control is not None:
            control.check()

    def irreplaceable(self) -> bool:
        """Whether ending it would lose something that can't be loaded again."""
        return bool(self.stateful) or self.ledger.holds_device_values()

    # Ending.

    def end(self) -> None:
        """Kill the worker, through no fault of the calls that are in it. Never blocks."""
        self._settle(Death("bystander", self.pid))

    def end_late(self, lane: LaneStatus, fault: Fault) -> None:
        """Kill the worker for the sake of one call, once we have seen where that is stuck."""
        self.dying = True
        assert lane.info is not None
        evidence = self._collector.while_stuck(lane.words[page.THREAD])
        suspects = {lane.number: lane.info.without_data()}
        self._settle(Death(fault, self.pid, "deadline", suspects, evidence=evidence))

    def condemn(
        self, reason: str, code: int | None = None, culprit: LaneStatus | None = None
    ) -> None:
        """The worker has crashed, or can't be believed."""
        stderr, lanes = self._tail.decode(errors="replace"), list(self.lanes)
        started = self.started or any(lane.words[page.THREAD] for lane in lanes)
        working = {n: info for n in lanes if (info := n.info) and (n is culprit or n.working())}
        thread = faulting_thread(stderr)
        known = [n for n, info in working.items() if n is culprit or info.rehearsed]
        known = known or [n for n in working if thread and n.words[page.PYTHON_THREAD] == thread]
        suspects = {n.number: working[n].without_data() for n in known[:1] or working}
        fault: Fault = "killed" if code in processes.KILLED else "crash"
        if any(info.rehearsed for info in suspects.values()):
            fault = "rehearsed"
        death = Death(fault, self.pid, reason, suspects, started, code, stderr)
        if self.dying and culprit is None:
            death = death._replace(evidence=self._collector.after_crash(stderr))
        self._settle(death)

    def _settle(self, death: Death) -> None:
        try:
            if self._fate.claim(death):
                self.death = death
                if self.pid:
                    self.child.kill()
                self._on_death(self)
        finally:
            if self._fate.winner is death:  # an interrupt may have come anywhere above
                self.death = death
                self.ended.set()
                if self.pid:
                    self.child.kill()
                self.turns.wake()


def start_failure(device: str, error: Exception) -> WorkerCrashedError:
    return WorkerCrashedError(
        f"No worker could be started for {device}: {error}. Check the limits on memory, processes "
        "and open files.",
        reason="could not start",
        phase="start",
        device=device,
    )
