"""How a worker ended, who is to blame, and what each party is told."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from safeort._base import output
from safeort._base.faults import Fault
from safeort._crash import Evidence
from safeort._workers import interpreter
from safeort._workers.host.call_info import CallInfo, Owner, Phase
from safeort.errors import DeadlineError, SafeOrtError, UnsupportedError, WorkerCrashedError

_LAUNCH = os.urandom(8).hex()  # another launch's worker may have the same pid


class Death(NamedTuple):
    fault: Fault  # "bystander" if we ended it for no fault of any call's
    pid: int
    reason: str = "it was ended"
    suspects: dict[int, CallInfo] = {}  # noqa: RUF012 - by lane
    started: bool = True
    exit_code: int | None = None
    stderr: str = ""
    evidence: Evidence = Evidence()

    def for_caller(self, lane: int, owner: Owner) -> SafeOrtError:
        if lane in self.suspects:
            alone = len(self.suspects) == 1 or not self.started
            return self._crash(owner, self.suspects[lane], self.fault if alone else "suspect")
        if not self.started and self.fault != "bystander":  # the next would do no better
            return self._crash(owner, None, self.fault)
        return self._crash(owner, CallInfo(owner, "run"), "bystander")

    def for_owner(self, owner: Owner) -> SafeOrtError | None:
        """The error for a model that the worker held. None if another was to blame."""
        info = next((each for each in self.suspects.values() if each.owner is owner), None)
        if self.fault == "bystander" or (self.suspects and info is None):
            return None
        if self.reason == "deadline" and info is not None:
            return self._hang(info)
        clear = len(self.suspects) == 1 or not (self.suspects or owner.shared)
        return self._crash(owner, info, self.fault if clear else "suspect")

    def _worker(self, owner: Owner) -> str:
        session = f"{owner.name!r} on " if owner.name else ""
        return f"The worker for {session}{owner.device} (pid {self.pid})"

    def _crash(self, owner: Owner, info: CallInfo | None, fault: Fault) -> SafeOrtError:
        unaware = not self.started and interpreter.frozen()
        if unaware and self.exit_code in (0, interpreter.FORGOT_FREEZE_SUPPORT):
            # The application ran in place of a worker, until it ended or came to start one.
            return UnsupportedError(interpreter.FREEZE_ADVICE)
        phase: Phase = "start" if not self.started else info.phase if info else "idle"
        module, stack, minidump, obstacle = self.evidence
        during = "while idle" if phase == "idle" else f"during {phase}"
        where = f" in {module}" if module else ""
        summary = f"{self._worker(owner)} died {during}: {self.reason}{where}."
        if self.reason == "SIGKILL":
            summary += " Something killed it; the usual cause is that memory ran out."
        elif obstacle:
            summary += f" There is no native stack, because {obstacle}."
        if not self.started:
            summary = f"{summary} {interpreter.advice()}".strip()
        last = output.last_words(self.stderr)
        error = WorkerCrashedError(
            f"{summary} Its last output:\n{last}" if last else summary,
            reason=self.reason,
            exit_code=self.exit_code,
            phase=phase,
            device=owner.device,
            stderr=self.stderr,
            module=module,
            native_stack=stack,
            minidump=minidump,
            context=self._context(owner, info),
        )
        error._fault, error._summary = fault, summary
        return error

    def _hang(self, info: CallInfo) -> DeadlineError:
        module, stack, *_ = self.evidence
        where = f" It was in {module}." if module else ""
        owner = info.owner
        facts = {"device": owner.device, "phase": info.phase, "module": module}
        error = DeadlineError(
            f"{self._worker(owner)} was ended during {info.phase}, which took too long.{where}",
            native_stack=stack,
            context=facts | self._context(owner, info),
        )
        error._fault = self.fault
        return error

    def _context(self, owner: Owner, info: CallInfo | None) -> dict[str, object]:
        return {
            "session": owner.name,
            **owner.context(),
            "inputs": info.feed if info and info.feed else {},
            "packages": owner.packages,
            "origin": [_LAUNCH, self.pid, self.stderr],
            "why_no_stack": "" if self.evidence.native_stack else self._why_no_stack(),
        }

    def _why_no_stack(self) -> str:
        if self.fault in ("killed", "bystander"):
            return "the worker was killed"
        if self.reason == "deadline":
            return self.evidence.obstacle or "the worker didn't say where it was"
        return self.evidence.obstacle or "the worker ended in a way that no fault handler saw"


def faulting_thread(stderr: str) -> int:
    """The Python thread that faulthandler found at fault, or 0."""
    found = re.findall(r"^Current thread 0x([0-9a-f]{1,16})", stderr, re.MULTILINE)
    return int(found[-1], 16) if found else 0
