"""Random programs give the same on the raw runtime and on safeort, but for declared differences.

SAFEORT_TEST_SEEDS=1000:3000 runs those seeds.
"""

import importlib.util
import os

import pytest

from support import python, source
from support.sides import MODES

CHOSEN = os.environ.get("SAFEORT_TEST_SEEDS")


def chosen_or(seeds):
    return range(*map(int, CHOSEN.split(":"))) if CHOSEN else seeds


def check(seeds, isolated, folder):
    code = """
        import pathlib
        from support.differences import check
        check(seeds, isolated, pathlib.Path("work").absolute())
        """
    program = source(code, seeds=seeds, isolated=isolated)
    done = python("-X", "faulthandler", "-c", program, cwd=folder, timeout=100 + 5 * len(seeds))
    assert done.returncode == 0, done.stderr


@pytest.mark.timeout(0)  # the program has a deadline of its own
def test_random_programs(isolated, tmp_path):
    few = range(60, 64) if isolated else [*range(60), 1870, 3544, 3626]
    check(chosen_or(few), isolated, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_more_random_programs(isolated, tmp_path):
    check(range(100, 125 if isolated else 600), isolated, tmp_path)


def check_values(mode, folder, **seeds):
    """Each keyword names one of `support.value_programs`, and gives its seeds."""
    if importlib.util.find_spec("openvino") is None:
        seeds.pop("batches", None)
    code = """
        from support.differences import check_values
        check_values(seeds, mode)
        """
    program, count = source(code, seeds=seeds, mode=mode), sum(map(len, seeds.values()))
    done = python("-X", "faulthandler", "-c", program, cwd=folder, timeout=100 + 5 * count)
    last = done.stdout.splitlines()[-1:]
    assert done.returncode == 0, f"exit {done.returncode} after {last}\n{done.stderr}"
    return done


# A program with a worker costs half a second, so these are seeds that have each found a fault.
FEW = {
    "inprocess": {"runs": range(20), "bindings": range(20), "batches": range(3)},
    "isolated": {
        "runs": [5, 11, 42],  # a seeded .ort file, a shape set by data, an overridden initializer
        "bindings": [21],  # memory that only an OrtValue owns, also bound by its address
    },
    "pool": {
        "bindings": [39, 56],  # a neighbour's crash while overlapping memory is updated
        "batches": [2],  # rows that are refilled, before and after a crash
    },
}


@pytest.mark.timeout(0)
@pytest.mark.parametrize("where", MODES)
@pytest.mark.slow
def test_programs_about_values(where, tmp_path):
    names = ("runs", "bindings", "batches")
    seeds = {name: chosen_or(FEW[where].get(name, [])) for name in names}
    # An in-process runtime logs straight to stderr, where the program itself can't see it.
    assert "[E:onnxruntime" not in check_values(where, tmp_path, **seeds).stderr


@pytest.mark.slow
@pytest.mark.timeout(0)
@pytest.mark.parametrize("where", MODES)
def test_more_programs_about_values(where, tmp_path):
    seeds = range(100, 140 if where == "inprocess" else 107)
    check_values(where, tmp_path, runs=seeds, bindings=seeds, batches=seeds[::4])


def check_device_values(seeds, mode, folder, gpu):
    pytest.importorskip("openvino")
    for seed in seeds:  # a process each, since one that has lost its device never gets it back
        gpu.mend()
        check_values(mode, folder, device_values=[seed])


@pytest.mark.timeout(0)
@pytest.mark.parametrize("where", MODES)
def test_programs_about_values_on_a_gpu(gpu, where, tmp_path):
    # The driver loses the device in 3, the session falls back in 4, and a worker crashes in 8.
    seeds = {"inprocess": [3, 4], "isolated": [3], "pool": [4, 8]}[where]
    check_device_values(chosen_or(seeds), where, tmp_path, gpu)


@pytest.mark.slow
@pytest.mark.timeout(0)
@pytest.mark.parametrize("where", MODES)
def test_more_programs_about_values_on_a_gpu(gpu, where, tmp_path):
    check_device_values([11], where, tmp_path, gpu)
