"""Playing a program on the raw runtime and on safeort, and finding where the two differ."""

import logging
import os
import random
import re
import shutil
import warnings

import numpy as np
import onnxruntime

import safeort

from support import value_programs
from support.scenarios import Failure, Scenario
from support.sides import Ours, Raw, Refused


def same(ours, raw):
    if isinstance(raw, np.ndarray):
        assert type(ours) is np.ndarray
        np.testing.assert_array_equal(ours, raw, strict=True)
    elif isinstance(raw, list):
        assert type(ours) is list and len(ours) == len(raw)
        for pair in zip(ours, raw, strict=True):
            same(*pair)
    else:
        assert ours == raw


def words(error):
    """A message, less its paths, and less which of several bad tensors it happens to name."""
    message = re.sub(r"\bw\d\b|offset: \d+", "", str(error))
    return re.sub(r'"[^"]*"|\[[^\]]*[/\\][^\]]*\]|\S*[/\\]\S*', "PATH", message)


def compare(scenario, isolated, folder):
    def play(library, options_from, **keywords):
        os.chdir(folder.parent), shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(), os.chdir(folder)
        return list(scenario.play(library, options_from, **keywords))

    # Declared: raw options can't be read back in full, so a worker or a pickle gets only part.
    raw_options = scenario.raw_options and not scenario.fixed_batch
    expected = play(onnxruntime, onnxruntime)
    keywords = {"isolated": isolated, "copy_model": scenario.copy_model}
    got = play(safeort, onnxruntime if raw_options else safeort, **keywords)
    for (step, ours), (_, raw) in zip(got, expected, strict=False):
        if not isinstance(raw, Failure):
            if isinstance(ours, Failure):
                raise AssertionError(f"only safeort failed, at {step}") from ours.error
            same(ours, raw)
        elif "but it is a symbolic link" in str(raw.error):
            assert step == "load"  # declared: weights may be a symlink
        elif isinstance(ours, Failure):
            assert isinstance(ours.error, safeort.SafeOrtError), ours.error
            assert isinstance(ours.error, type(raw.error)), (step, ours.error, raw.error)
            assert words(raw.error) in words(ours.error), (step, ours.error, raw.error)
        else:  # declared: a few models load that raw refuses, for its layout or its first bytes
            assert step == "load" and scenario.damage in (None, "no weights", "short weights")
            assert scenario.layout is not None or scenario.source is bytes, raw.error


def check(seeds, isolated, folder):
    failures = []
    for seed in seeds:
        scenario = Scenario(seed)
        try:
            compare(scenario, isolated, folder)
        except AssertionError as error:
            error.add_note(f"Seed {seed}: {scenario}")
            failures.append(error)
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(seeds)} programs differ", failures)


def compare_values(program, seed, mode):
    expected = list(program(random.Random(seed), Raw()))
    logged, handler = [], logging.Handler(logging.ERROR)
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("safeort").addHandler(handler)
    try:
        with Ours(mode) as side:
            steps = program(random.Random(seed), side)
            for index, (what, raw) in enumerate(expected):
                try:
                    _, ours = next(steps)
                    if not isinstance(ours, Refused):
                        same(ours, raw)
                except Exception as error:
                    error.add_note(f"Result {index}: {what}")
                    raise
    finally:
        logging.getLogger("safeort").removeHandler(handler)
    assert side.disturbed or not logged, f"nothing failed, but this was logged: {logged}"


def check_values(seeds, mode):
    """`seeds` has the seeds for each of `support.value_programs`, by the program's name."""
    warnings.simplefilter("ignore", safeort.FallbackWarning)
    failures = []
    for name, chosen in seeds.items():
        for seed in chosen:
            print(name, seed, flush=True)  # the last line names the program, if this process dies
            try:
                compare_values(getattr(value_programs, name), seed, mode)
            except Exception as error:
                error.add_note(f"Seed {seed} of {name}, {mode}")
                failures.append(error)
    if failures:
        raise ExceptionGroup(f"{len(failures)} programs differ", failures)
