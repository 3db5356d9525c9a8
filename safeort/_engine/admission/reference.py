"""The copy of a model on the CPU that `verify` believes.

It runs in a worker of its own, at low priority, and is unloaded when no check has needed it for a
while. Its owner makes one call at a time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from safeort._base import vendors
from safeort._base.control import Control
from safeort._devices import names
from safeort._engine import idle
from safeort._engine.admission.loader import Loader
from safeort._engine.calls import Invoke, Run
from safeort._engine.gate import SHUT, Gate
from safeort._model.recipe import Plan
from safeort._model.settings import PROVIDER_CALLS, WRITE_CONTEXT, Settings
from safeort.errors import WorkerCrashedError

IDLE = 15.0
_OPENVINO_CALLS = ("compile_model", "import_model", "set_property")


class Reference:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        on_openvino = loader.recipe().snapshot.format == "ir" or not vendors.installed(
            "onnxruntime"
        )
        self.target = names.OPENVINO_CPU if on_openvino else names.CPU
        self._optimised = True
        self._gate = Gate()
        self._spent = 0.0  # by the workers before the present one

    def run(self, call: Run, control: Control) -> Sequence[object]:
        """From a fresh state, if the model has one."""
        for last in (False, True):  # its worker may be killed, through no fault of the model's
            try:
                while (results := self._run(call, control)) is SHUT:
                    self._gate = self._loader.load_for_trial(
                        self.target, control.branch(), self._plan()
                    )
                    idle.watch(self._gate, IDLE, self._unload)
                break
            except WorkerCrashedError:
                self._unload(self._gate)
                if last:
                    raise
        return results

    def _run(self, call: Run, control: Control) -> Sequence[object]:
        gate = self._gate
        gate.used = True
        if (backend := gate.open) is not None and backend.placement.stateful:
            gate.enter(Invoke("reset_state"), control)
        results: Sequence[object] = gate.enter(call, control)
        return results

    def change_optimiser(self) -> bool:
        """Turn optimisations off, or on again, since the optimiser can be wrong too."""
        if self.target.runtime != "onnxruntime":
            return False
        self._optimised = not self._optimised
        self._unload(self._gate)
        return True

    def cpu_seconds(self) -> float:
        """How much work it has done in all, loading included."""
        from safeort._system import processes

        backend = self._gate.backend
        with contextlib.suppress(OSError):
            return self._spent + sum(
                map(processes.cpu_seconds, backend.worker_pids() if backend else ())
            )
        return self._spent

    def _unload(self, gate: Gate) -> None:
        if gate is self._gate:
            self._spent = self.cpu_seconds()
        gate.retire(True)

    def _plan(self) -> Plan:
        plan = self._loader.plan
        values, entries, calls, _ = plan.options
        entries = {
            key: value
            for key, value in entries.items()
            if key != WRITE_CONTEXT and not key.lower().startswith("openvino.")
        }
        entries["session.intra_op.allow_spinning"] = "0"
        if not self._optimised:
            values = values | {"graph_optimization_level": 0}
        calls = tuple(call for call in calls if call[0] not in (*PROVIDER_CALLS, *_OPENVINO_CALLS))
        pool = plan.pool._replace(low=True, max_memory=None)
        return plan._replace(options=Settings(values, entries, calls), pool=pool, setup=())
