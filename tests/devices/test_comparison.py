"""Which differences count, and which outputs can be compared at all."""

import numpy as np
import pytest

from safeort._devices.comparison import TOLERANCES, compare
from safeort._model import stability
from safeort._model.files.snapshot import capture

from support.models import LOOP, model

ROW = np.linspace(1, 2, 64, dtype=np.float32)
LOWEST = np.finfo(np.float32).min


def but(index, value):
    return np.where(np.arange(64) == index, value, ROW).astype(np.float32)


@pytest.mark.parametrize(
    ("got", "want", "behaviour", "outcome"),
    [
        (ROW * 1.01, ROW, "rounded", "right"),
        (ROW * 0.9, ROW, "rounded", "wrong"),
        (but(5, 0), ROW, "rounded", "wrong"),
        (but(5, np.nan), ROW, "rounded", "wrong"),
        (ROW, but(5, np.nan), "rounded", "right"),
        (but(5, -np.inf), but(5, LOWEST), "rounded", "right"),
        (but(5, LOWEST) / 2, but(5, LOWEST), "rounded", "wrong"),
        (ROW[:60], ROW, "rounded", "wrong"),
        (ROW * 1e-8, ROW * -1e-8, "rounded", "right"),
        ([ROW, ROW * 2], [ROW, ROW], "rounded", "wrong"),
        ([{1: 0.5, 2: 0.5}], [{2: 0.5, 1: 0.501}], "rounded", "right"),
        (np.array([2**60 + 1]), np.array([2**60]), "exact", "wrong"),
        (np.array([4]), np.array([3]), "rounded", "unsure"),
        (np.array(["a"], object), np.array(["b"], object), "exact", "wrong"),
        (ROW[::-1], ROW, "unstable", "unsure"),
        (ROW[:60], ROW, "random", "unsure"),
        (ROW * 0, ROW, "unstable", "wrong"),
        (np.zeros(60, np.float32), ROW, "random", "wrong"),
        (but(5, np.inf), ROW, "random", "wrong"),
    ],
)
def test_outcomes(got, want, behaviour, outcome):
    assert compare(got, want, behaviour, TOLERANCES["full"]).outcome == outcome


@pytest.mark.parametrize(
    ("nodes", "behaviour"),
    [
        ("y = Mul(i, i)", "exact"),
        ("y = Shape(x)", "exact"),
        ("y = Relu(x)", "rounded"),
        ("y = Dropout(x)", "rounded"),
        ("f = Cast <to = 1> (i) m = Cast <to = 9> (f) y = Where(m, x, x)", "rounded"),
        ("s = Shape(x) f = Cast <to = 1> (s) y = Floor(f)", "rounded"),
        ("y = ArgMax(x)", "unstable"),
        ("v, j = TopK(x, i) y = Gather(x, j)", "unstable"),
        ("n = Cast <to = 7> (x) y = ConstantOfShape(n)", "unstable"),
        ("y = CastLike(x, i)", "unstable"),
        ("r = RandomUniformLike <seed = 1.0> (x) y = Add(x, r)", "random"),
    ],
)
def test_what_an_output_follows_from(nodes, behaviour):
    source = model(f"g (float[N] x, int64[1] i) => (float y) {{{nodes}}}")
    assert stability.of(capture(source)) == ("full", {"y": behaviour}, "rounded")


def test_loops_are_followed_and_the_arithmetic_is_found():
    half = model("g (float[N] x) => (float16[N] y) {y = Cast <to = 10> (x)}")
    coarse = model("g (float[N] x) => (uint8[N] y) {y, s, z = DynamicQuantizeLinear(x)}")
    assert stability.of(capture(LOOP)).of("y") == "rounded"
    assert [stability.of(capture(m)).arithmetic for m in (half, coarse)] == ["half", "quantised"]


@pytest.mark.parametrize(
    ("got", "want", "words"),
    [
        (ROW * 1.5, ROW, "error of 0.5, where 0.02 is allowed"),
        (ROW, ROW * 0, "by as much as 2, where that is zero"),
        (np.array([7]), np.array([4]), "by as much as 3, where it should be the same"),
    ],
)
def test_the_size_of_an_error_is_told(got, want, words):
    assert words in compare(got, want, "exact", TOLERANCES["full"]).detail
