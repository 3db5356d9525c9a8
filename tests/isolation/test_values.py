import math
import os
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest

import safeort
from safeort import UnsupportedError, WorkerCrashedError
from safeort._system import processes
from safeort._workers.host import prepared
from safeort._workers.host.memory import arena
from safeort._workers.protocol import codec, page, replies

from support import backend_of, kill, linux_only, posix_only, until
from support.models import FEED, LOOP, X, add, identity, model

NUMBERS = "float double float16 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905


def same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            same(*pair)
    else:
        assert ours == theirs


def test_every_dtype_and_size_crosses(isolate):
    inputs = ", ".join(f"{kind}[] x_{kind}" for kind in NUMBERS)
    body = " ".join(f"y_{kind} = Identity(x_{kind})" for kind in NUMBERS)
    session = isolate(model(f"g ({inputs}) => ({inputs.replace('x_', 'y_')}) {{{body}}}"))
    random = np.random.default_rng(0)
    for shape in [(), (0,), (3, 0, 2), (7,), (5000,), (301, 301), (301, 301), (301, 301), (1,)]:
        feed = {
            f"x_{kind}": np.asarray(random.random(shape) * 100).astype(
                "float32" if kind == "float" else kind
            )
            for kind in NUMBERS
        }
        same(session.run(None, feed), list(feed.values()))


def test_strings_sequences_maps_and_optionals_cross(isolate):
    source = model("""
        g (string[] s, seq(float[N]) q, optional(float[N]) o, map(int64, float) m, float[N, 2] p)
        => (string[] t, seq(float[N]) r, bool has, optional(float[N]) again, float[1, 2] v,
            seq(map(string, float)) labels, seq(map(int64, float)) numbers) {
            t = Identity(s)
            r = Identity(q)
            has = OptionalHasElement(o)
            again = Identity(o)
            v = ai.onnx.ml.DictVectorizer <int64_vocabulary = [3, 5]> (m)
            labels = ai.onnx.ml.ZipMap <classlabels_strings = ["keys", "猫"]> (p)
            numbers = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 2]> (p)
        }""")
    session, raw = isolate(source), onnxruntime.InferenceSession(source)
    rest = {"m": {5: 1.5}, "p": np.array([[0.1, math.inf]], np.float32)}
    for feed in (
        {"s": np.array([["é", ""], ['a\n"', "東京"]], object), "q": [X, X[:0]], "o": X},
        {"s": np.array("one", object), "q": [np.ones(200_000, np.float32)] * 3, "o": None},
        {"s": np.array(["x" * 300_000] * 4, object), "q": [X], "o": X},
    ):
        same(session.run(None, feed | rest), raw.run(None, feed | rest))
    feed = {"s": np.array([b"ab", "é".encode()]), "q": [[1, 2]]} | rest
    same(session.run(["t", "r"], feed), [np.array(["ab", "é"], object), [X[1:3]]])


def test_outputs_whose_shape_depends_on_the_data(isolate, device):
    session = isolate(model("g (float[N] x) => (int64[1, M] y) {y = NonZero(x)}"), device=device)
    for count in (90_000, 90_000, 90_000, 90_000, 70_000, 0, 100_000, 90_000):
        x = (np.arange(100_000) < count).astype(np.float32)
        same(session.run(None, {"x": x}), [np.arange(count, dtype=np.int64)[None]])


@posix_only
def test_keeping_thousands_of_results_exhausts_no_descriptors(isolate):
    session, before = isolate(add(1)), len(os.listdir("/dev/fd"))
    kept = [session.run(None, {"x": np.full(20_000, k, "f")})[0][::2] for k in range(2000)]
    kept += [session.empty(20_000) for _ in range(200)]
    assert len(os.listdir("/dev/fd")) < before + 80
    session.close()
    assert all((result == k + 1).all() for k, result in enumerate(kept[:2000]))


def test_an_empty_array_is_passed_without_a_copy_and_outlives_everything(isolate, monkeypatch):
    session = isolate(add(1))
    x = session.empty((3, 100_000), np.float32)
    monkeypatch.setattr(arena, "copy", None)
    for k in range(3):
        x[:] = np.arange(3)[:, None] + k
        (y,) = session.run(None, {"x": x[1]})
        assert (y == k + 2).all()
    assert (session.run(None, {"x": y})[0] == 5).all()  # a result goes back in without one, too
    safeort.testing.crash_next_run(session)
    with pytest.raises(WorkerCrashedError):
        session.run(None, FEED)
    session.swap(add(2))
    assert (session.run(None, {"x": x[2]})[0] == 6).all()
    session.close()
    x += 1
    assert (pickle.loads(pickle.dumps(x))[0] == 3).all()


@pytest.mark.parametrize("scale", [1, 40_000], ids=["small", "large"])
def test_the_fast_path_equals_the_plain_path(isolate, device, monkeypatch, scale):
    source = model("""
        g (float[N] x, int64[K] i) => (int64[1, M] y, float[K] picked, float[N] z)
        {y = NonZero(x)  picked = Gather(x, i)  z = Neg(x)}""")
    fast, plain = isolate(source, device=device), isolate(source, device=device)
    slow_runs, prepare = [], prepared.Runs._prepare

    def noted(self, lane, *arguments):
        if self is not backend_of(plain)._runs:
            slow_runs.append(1)
            return prepare(self, lane, *arguments)
        try:
            return prepare(self, lane, *arguments)
        finally:
            lane.prepared.clear()  # so that no request seems to repeat

    def outcome(session, *arguments, **keywords):
        try:
            return session.run(*arguments, **keywords)
        except safeort.SafeOrtError as error:
            return type(error).__name__, str(error)

    monkeypatch.setattr(prepared.Runs, "_prepare", noted)
    random = np.random.default_rng(0)
    rounds = 60 if scale == 1 else 12
    for turn in range(rounds):
        size = random.integers(2, 4)
        # Once the shape of a large y has surprised it, safeort stops forecasting shapes.
        choices = 4 if scale == 1 or turn >= 9 else 2
        names = [["z"], ["picked", "z"], None, ["y"]][random.integers(choices)]
        timeout = [None, 60][random.integers(2)]
        for _ in range(15):
            x = np.tile((random.random(size) < 0.97) * random.random(size, np.float32), scale)
            i = np.array([99 if device == "cpu" and random.random() < 0.03 else 1])
            odd = [x.astype(">f4"), x.tolist(), x.astype("f8"), x[None], x[::-1]]
            feed = {"i": i, "x": odd[random.integers(5)] if random.random() < 0.05 else x}
            same(*(outcome(session, names, feed, timeout=timeout) for session in (fast, plain)))
    assert rounds < len(slow_runs) < 10 * rounds  # of 15 in each round


@pytest.mark.parametrize("size", [20_000, 100_000], ids=["copied", "bound"])
@pytest.mark.parametrize("kept", [0, 1, 6])
def test_repeating_large_requests_never_mix_their_results(isolate, device, size, kept):
    source = model("""
        g (float[N] x, float[K] mask) => (int64[1, M] where, float[N] y, float[N] z, float[1] top) {
            where = NonZero(mask)  y = Relu(x)  z = Neg(x)  top = ReduceMax(x)
        }""")
    session, held = isolate(source, device=device), []
    shared = session.empty(size)
    # The first output outgrows the message late on, which moves the others in their block.
    for turn, count in enumerate([3] * 30 + [8000] * 10 + [3] * 10):
        x = shared if turn % 20 < 12 else np.empty(size, np.float32)
        x[:] = np.arange(size) + turn
        mask = (np.arange(8000) < count).astype(np.float32)
        expected = [np.arange(count, dtype=np.int64)[None], x.copy(), -x, x[-1:].copy()]
        held.append((session.run(None, {"x": x, "mask": mask}), expected))
        for pair in held:
            same(*pair)
        del pair, held[: max(0, len(held) - kept)]


@linux_only
def test_a_worker_lets_go_of_memory_that_it_used_again_and_again(isolate):
    session = isolate(add(1))
    x = session.empty(1_000_000)
    for _ in range(8):
        session.run(None, {"x": x})
    maps = Path(f"/proc/{session.worker_pids[0]}/maps")
    assert maps.read_text().count("memfd:safeort (deleted)") > 1
    del x
    until(lambda: maps.read_text().count("memfd:safeort (deleted)") == 1)  # the lane's page


def test_a_deadline_that_passes_during_the_copy_costs_no_worker(isolate):
    session = isolate(add(1))
    pids, x = session.worker_pids, np.arange(20_000_000, dtype=np.float32)
    with pytest.raises(safeort.DeadlineError):
        session.run(None, {"x": x}, timeout=1e-3)
    assert session.worker_pids == pids
    same(session.run(None, {"x": x[::2]}, timeout=100), [x[::2] + 1])


def test_without_shared_memory_tensors_take_the_pipe(isolate, monkeypatch):
    def full(size):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(processes, "create_memory", full)
    session = isolate(add(1))
    x = session.empty(1_000_001)
    x[:] = 1
    for _ in range(3):
        (y,) = session.run(None, {"x": x})
        assert (y == 2).all() and y.flags.writeable and y.flags.aligned


@pytest.mark.parametrize(
    "garbage", [b"\xff", os.urandom(100), pickle.dumps(print), b"\0" * 70_000], ids=len
)
def test_garbage_on_the_channel_is_a_crash(isolate, garbage, monkeypatch):
    session = isolate(add(1))
    (lane,) = backend_of(session)._ready[0]._idle
    lane.tag = 0x01020304
    monkeypatch.setattr(lane.channel, "receive", lambda *_: garbage[:60_000])
    with pytest.raises(WorkerCrashedError, match="corrupt reply"):
        session.run(None, FEED)
    assert session.run(None, FEED)[0][0] == 1


@pytest.mark.parametrize(
    "tree",
    [
        ["small", "<f4", [10**9], page.REPLIES],
        ["small", "<f4", [4], -8],
        ["small", "<f4", [4], 0],
        ["small", "<f4", [-1], page.REPLIES],
        ["small", "|O", [1], page.REPLIES],
        ["large", 77],
        ["list", [["small", "<f4", [1000], page.REPLIES]] * 10_000],
        ["packed", 8, [1], ["small", "|u1", [8], page.REPLIES]],
        ["pickle", 0, 16],
        replies.FILLED,
    ],
    ids=lambda tree: str(tree)[:30],
)
def test_sizes_and_offsets_from_a_worker_are_checked(tree):
    with pytest.raises(codec.GarbageError):
        replies.Reader(memoryview(bytearray(page.SIZE)), [], None).read([tree], [None])


def test_what_cannot_cross_says_so(isolate):
    session = isolate(identity())
    pids = session.worker_pids
    cpu = onnxruntime.OrtDevice.make("cpu", 0)
    sparse = onnxruntime.SparseTensor.sparse_coo_from_numpy([4], X, np.arange(4, dtype="i8"), cpu)
    with pytest.raises(UnsupportedError, match="SparseTensor"):
        session.run(None, {"x": sparse})
    assert session.worker_pids == pids
    with safeort.SessionOptions() as options, pytest.raises(UnsupportedError, match="function"):
        options.set_provider_selection_policy_delegate(print)
        isolate(add(1), options)


def has_stopped_computing(pid):
    try:
        return psutil.Process(pid).cpu_percent(interval=0.2) == 0
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("cold", [False, True])
def test_a_late_run_writes_nothing_after_its_caller_has_left(isolate, cold):
    session = isolate(LOOP, timeout=0.2)
    if cold:  # whose late run is left to finish
        kill(session.worker_pids[0])
        until(lambda: session.stats().restarts)
    (pid,), y = session.worker_pids, session.empty(100_000)
    with session.io_binding() as binding:
        binding.bind_cpu_input("x", np.zeros_like(y))
        binding.bind_cpu_input("n", np.array(60_000))
        binding.bind_ortvalue_output("y", safeort.OrtValue.ortvalue_from_numpy(y))
        with pytest.raises(safeort.DeadlineError, match="The session is 'model', on cpu"):
            session.run_with_iobinding(binding)
    y[:] = -1
    until(lambda: has_stopped_computing(pid))
    assert (y == -1).all() and (not cold or session.worker_pids == (pid,))
