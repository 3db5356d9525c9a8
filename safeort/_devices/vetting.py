"""Whether a recipe may be loaded on a device, decided before this process goes near it."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from safeort._base import vendors
from safeort._base.control import Switch
from safeort._devices import crash_memory, screening
from safeort._devices.order import Skip, Step, steps_for
from safeort._devices.verdicts import Verdict
from safeort._model.recipe import Fake, Recipe, Target, device_name
from safeort._model.settings import Settings
from safeort.errors import DeviceUnavailableError


class Vetting(NamedTuple):
    recipe: Recipe
    cancel: Sequence[Switch]
    on_probe: Callable[[str], object]
    afresh: bool = False  # whatever is remembered against a device, try it

    def vet(self, step: Step, skips: list[Skip]) -> Target:
        """The step's target, less any later providers that don't work. Raises if it is unusable.

        A device that is in `skips` already is being tried as a last resort, whatever its history.
        """
        if not self.afresh and all(skip.step.target != step.target for skip in skips):
            self._heed_history(step)
        target = self._check(step.target)
        kept = list(target.providers[:1])
        for name, options in target.providers[1:]:
            other = Target(device_name(name, options), "onnxruntime", ((name, options),))
            try:
                if not self._check(other).fake or target.fake:
                    kept.append((name, options))
            except DeviceUnavailableError as error:
                if all(skip.step.label != name for skip in skips):
                    skips.append(Skip(Step(other, name), error))
        target = target._replace(providers=tuple(kept))
        snapshot, plan = self.recipe
        if screening.is_npu(target) and not target.fake and not plan.isolated:
            from safeort._devices import probe

            # An NPU's compiler can abort on one model and be fine with the probe's.
            plan = plan._replace(options=for_a_trial(plan.options), reloading=True)
            verdict = probe.judge_model(Recipe(snapshot, plan), target, self.cancel)
            if verdict.faulty:
                raise _refusal(
                    verdict._replace(reason=f"with this model, {verdict.reason}"), target
                )
        return target

    def _heed_history(self, step: Step) -> None:
        """Refuse a device that this model has had to leave before, if a later one works."""
        order = [each.target for each in steps_for(self.recipe)]
        rest = order[order.index(step.target) + 1 :] if step.target in order else []
        reason = crash_memory.why_left(self.recipe, step.target) if rest else None
        if reason is None or screening.among(step.target.name, screening.declared_fake):
            return
        for later in rest:
            with contextlib.suppress(DeviceUnavailableError):
                self._check(later)
                break
        else:
            return
        error = DeviceUnavailableError(
            f"this model has crashed on it before ({reason}). A swap that names it, "
            "safeort.devices(refresh=True) or `safeort doctor --refresh` gives it another chance"
        )
        error._faulty, error._status = True, "crashed"
        raise error

    def _check(self, target: Target) -> Target:
        """`target`, with what is now known of it."""
        snapshot, plan = self.recipe
        if reason := screening.obstacle(target):
            error = DeviceUnavailableError(reason)
            broken = screening.among(target.name, screening.declared_broken)
            error._status = "crashed" if broken else "absent"
            raise error
        if snapshot.format == "ir" and target.runtime != "openvino":
            raise DeviceUnavailableError("it can't run OpenVINO IR; only the openvino: devices can")
        if screening.among(target.name, screening.declared_fake):
            other = "openvino" if target.runtime == "onnxruntime" else "onnxruntime"
            runtime = target.runtime if vendors.installed(target.runtime) else other
            fake = screening.flaws.get(target.name.removesuffix(":0"), Fake())
            return target._replace(runtime=runtime, calls=(), fake=fake)  # type: ignore[arg-type]
        first = target._replace(providers=target.providers[:1])
        if not screening.needs_probe(first):
            return target
        host_knows = not plan.isolated or (
            "onnxruntime" in sys.modules and not plan.pool.initializer
        )
        if target.providers and host_knows:
            from safeort._runtimes import require
            from safeort._runtimes.onnxruntime import providers

            require("onnxruntime")
            providers.check_present(target.providers[0][0])  # which spares a probe
        from safeort._devices import probe

        self.on_probe(target.name)
        given = first, plan.options, plan.load_timeout, self.cancel, plan.pool
        verdict = probe.judge(*given, afresh=self.afresh)
        if not verdict.usable:
            raise _refusal(verdict, target)
        return target._replace(label=verdict.label, driver=verdict.driver)


def for_a_trial(options: Settings) -> Settings:
    """The caller's options, as far as another process can take them, and with no profile."""
    calls = tuple(call for call in options.calls if not any(map(callable, call[1])))
    return Settings(options.values | {"enable_profiling": False}, options.entries, calls)


def _refusal(verdict: Verdict, target: Target) -> DeviceUnavailableError:
    error = DeviceUnavailableError(verdict.reason)
    error._status = verdict.status
    if verdict.faulty:
        error._faulty, error.__cause__ = True, verdict.error(target.name)
    return error
