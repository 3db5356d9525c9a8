"""Count what `verify=True` catches, misses and wrongly condemns in ONNX's operator cases.

    python benchmarks/verdicts.py [--device webgpu] [--only WORD]

Each case gets a real session. The one short cut is that the references share a worker, since
starting one for each case would take most of the time.
"""

import argparse
import collections
import os
import re
import warnings

import numpy as np

import safeort
from safeort._engine.admission import judging, loader

import harness

RELATIVE, ABSOLUTE = 1e-2, 1e-3  # for each float, against the case's expected output
RANDOM = re.compile("bernoulli|random|training_dropout(?!_zero)")  # their expected output is luck
COLUMNS = {
    ("wrong", "condemned"): "Wrong, caught",
    ("wrong", "passed"): "Wrong, missed",
    ("wrong", "not compared"): "Wrong, not compared",
    ("right", "condemned"): "Right, condemned",
    ("right", "passed"): "Right, passed",
    ("right", "not compared"): "Right, not compared",
}


def cases():
    from onnx.backend.test.case.node import collect_testcases

    for case in collect_testcases():
        inputs, outputs = case.data_sets[0]
        names = (port.name for port in case.model.graph.input)
        arrays = (np.asarray(x) if isinstance(x, np.generic) else x for x in inputs)
        feed = dict(zip(names, arrays, strict=False))
        yield case.name, case.model.SerializeToString(), feed, list(outputs)


def agrees(got, expected):
    """It owes nothing to safeort's own comparison."""
    if isinstance(expected, list):
        return len(got) == len(expected) and all(map(agrees, got, expected))
    got, expected = np.asarray(got), np.asarray(expected)
    if got.shape != expected.shape and not got.size == expected.size == 1:
        return False
    if expected.dtype.kind == "f":
        return np.allclose(got, expected, RELATIVE, ABSOLUTE, equal_nan=True)
    return got.ravel().tolist() == expected.ravel().tolist()


def share_references(pool):
    for_trial = loader.Loader._for_trial

    def shared(self, recipe):
        recipe = for_trial(self, recipe)
        return recipe._replace(plan=recipe.plan._replace(shared=pool._safeort_live().pool))

    loader.Loader._for_trial = shared


def record_checks():
    """A condemned answer never reaches the caller, so this keeps each one with its verdict."""
    checks, judge = [], judging.Judge.judge

    def recorded(self, call, got, control, **keywords):
        verdict = judge(self, call, got, control, **keywords)
        checks.append((list(got.values()), verdict))
        return verdict

    judging.Judge.judge = recorded
    return checks


def try_case(model, feed, device, pool, checks):
    """The device's answer, what became of it and why. None if the device gave no answer."""
    checks.clear()
    try:
        with safeort.InferenceSession(
            model, device=device, isolated=pool, verify=True, timeout=20
        ) as session:
            if session.device != device:
                return None
            got, note = session.run(None, feed), session.devices()[0].reason
    except safeort.SafeOrtError:
        if checks and checks[0][1].outcome == "wrong":
            return checks[0][0], "condemned", checks[0][1].detail
        return None
    if checks and checks[0][1].outcome == "right":
        return got, "passed", f"within {checks[0][1].error or 0:.2g} of the CPU"
    return got, "not compared", note.partition("this model: ")[2] or "no warning was given"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", action="append", help="default: webgpu and openvino:CPU")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["SAFEORT_CACHE_DIR"] = str(harness.folder())  # so that no verdict is recalled
    chosen = [c for c in cases() if re.search(options.only, c[0]) and not RANDOM.search(c[0])]
    share_references(harness.CLEANUP.enter_context(safeort.WorkerPool(1)))
    checks, rows = record_checks(), []
    for device in options.device or ["webgpu", "openvino:CPU"]:
        counts = collections.Counter()
        with safeort.WorkerPool(1) as pool:
            for name, model, feed, expected in chosen:
                if found := try_case(model, feed, device, pool, checks):
                    got, verdict, why = found
                    key = "right" if agrees(got, expected) else "wrong", verdict
                    counts[key] += 1
                    if key != ("right", "passed"):
                        print(f"{device}: {COLUMNS[key]}: {name}: {why:.150}", flush=True)
        rows.append([device, counts.total(), *(counts[key] for key in COLUMNS)])
    heads = ["Device", f"Answers, of {len(chosen)} cases", *COLUMNS.values()]
    for row in (heads, ["---"] * len(heads), *rows):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    with harness.CLEANUP:
        main()
