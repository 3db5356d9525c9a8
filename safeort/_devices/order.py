"""The devices that a recipe may be loaded on, best first."""

from typing import NamedTuple

from safeort._base import vendors
from safeort._base.raw_errors import also
from safeort._devices import names, screening
from safeort._model.recipe import CPU_PROVIDER, Plan, Recipe, Target, device_name
from safeort._model.settings import PROVIDER_CALLS
from safeort.errors import (
    DeadlineError,
    DeviceUnavailableError,
    InvalidInputError,
    ModelLoadError,
    SafeOrtError,
    UnsupportedError,
    WorkerCrashedError,
)

_THE_CALLERS = (ModelLoadError, InvalidInputError, UnsupportedError)  # and no device's


class Step(NamedTuple):
    target: Target
    label: str  # what the caller called it
    quiet: bool = False  # the caller left the choice to us, so skipping it earns no warning

    def goes_by(self, name: str | None) -> bool:
        return name is not None and screening.among(name, [self.target.name, self.label])


class Skip(NamedTuple):
    step: Step
    error: SafeOrtError

    @property
    def reason(self) -> str:
        """The error's message, without any of a worker's output."""
        return self.error._summary or str(self.error)

    @property
    def notable(self) -> bool:
        """Whether it deserves an event. A faulty driver does, even where it earns no warning."""
        faulty = self.error._faulty or isinstance(self.error, WorkerCrashedError | DeadlineError)
        return faulty or not self.step.quiet


def no_device(skips: list[Skip]) -> SafeOrtError:
    """The error when every device has been skipped. If one that works failed on this model, that
    failure is what the caller needs to know."""
    real = [skip for skip in skips if not isinstance(skip.error, DeviceUnavailableError)]
    every = "".join(f"\n  {skip.step.label}: {skip.error}" for skip in skips)
    if real:
        error = real[-1].error
        if real[-1] is skips[-1] or isinstance(error, _THE_CALLERS):
            if len(skips) > 1:
                error.add_note(f"Every device was tried:{every}")
            return error
    raw = dict.fromkeys(name for skip in skips for name in skip.error._raw[:1])
    message = f"No device can run the model:{every}\n`safeort doctor` reports on every device."
    failure = also(DeviceUnavailableError, message, *list(raw)[:1])
    failure.__cause__ = next((skip.error for skip in skips if skip.error._faulty), None)
    return failure


def bypassed(target: Target, device: str) -> list[Skip]:
    """A skip, if a model that was loaded on `target` turns out to run on some other `device`."""
    asked = target.name.partition(":")[0]
    if not (target.providers and target.accelerated) or device.partition(":")[0] == asked:
        return []
    error = DeviceUnavailableError("it takes none of this model's nodes")
    return [Skip(Step(target, target.name), error)]


def listed(plan: Plan) -> list[Step]:
    """The devices that the caller has asked for."""
    if plan.devices:
        steps = []
        for name in plan.devices:
            *better, last = names.targets(name, plan.options.entries)
            steps += [Step(target, target.name, quiet=True) for target in better]
            steps.append(Step(last, last.name))
        steps[:-1] = [s._replace(target=s.target._replace(choosy=True)) for s in steps[:-1]]
    elif plan.providers:
        given = plan.providers
        steps = [
            Step(Target(device_name(*given[i]), "onnxruntime", given[i:]), given[i][0])
            for i in range(len(given))
        ]
        if plan.enable_fallback and CPU_PROVIDER not in dict(given):
            steps.append(Step(names.CPU, CPU_PROVIDER))
    elif calls := tuple(call for call in plan.options.calls if call[0] in PROVIDER_CALLS):
        target = Target("the providers in the options", "onnxruntime", calls=calls)
        steps = [Step(target, target.name), Step(names.CPU, "cpu")][: 1 + plan.enable_fallback]
    else:
        steps = [Step(names.CPU._replace(providers=()), "cpu")]  # raw options may name providers
    return steps


def steps_for(recipe: Recipe) -> list[Step]:
    found = []
    for step in listed(recipe.plan):
        if step.target.name == "cpu" and recipe.snapshot.format == "ir":
            found.append(step._replace(target=names.OPENVINO_CPU))
        elif step.target.name == "cpu" and not vendors.installed("onnxruntime"):
            found += [step, Step(names.OPENVINO_CPU, "openvino:CPU")]
        else:
            found.append(step)
    return found
