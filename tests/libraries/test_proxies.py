"""`WorkerPool.import_module`: what crosses, what a proxy can do, callbacks and exceptions."""

import collections
import contextlib
import copy
import datetime
import os
import pickle
import queue
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import safeort

from support import Background, until
from support.models import add


@pytest.fixture(scope="module")
def pool():
    with safeort.WorkerPool() as pool:
        yield pool


@pytest.fixture
def toy(pool, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("programs"))
    return pool.import_module("toy", timeout=60)


def test_it_is_imported_only_in_the_worker(pool, toy):
    assert (toy.pid(),) == pool.pids and "toy" not in sys.modules
    with pytest.raises(ModuleNotFoundError, match="no_such_toy"):
        pool.import_module("no_such_toy")
    with pytest.raises(ValueError, match="full name"):
        pool.import_module(".toy")
    assert pool.import_module("os.path").basename("a/b") == "b"


def test_plain_data_crosses_by_value(toy):
    for value in [
        *(None, True, 1, 1.5, float("inf"), 2j, "\udc80é", b"\0", bytearray(b"a"), b"", 1 << 20000),
        *([1, (2, [3.0])], (), {1: {"a": (1,)}, (1, 2): None}, {1}, frozenset("a"), [1 << 20000]),
        *(Path("a"), datetime.datetime.now(datetime.UTC), datetime.timedelta(1, 2, 3)),
        *(np.float32(1.5), np.int64(3), np.bool_(True), np.str_("a"), np.dtype("f2")),
        os.urandom(3 << 20),
    ]:
        (back,), keywords = toy.echo(value, self=value)
        assert type(back) is type(value) and back == value == keywords["self"]
        assert toy.kind(value) == type(value).__name__
    assert toy.echo(collections.namedtuple("Local", "a")(1), np.array(2)[()]) == (((1,), 2), {})
    assert toy.Point(1, 2).y == 2 and toy.cycle()[1][1][0] == 1


def test_arrays_cross_by_value(toy):
    large = np.random.default_rng(0).random((600, 600))
    for array in [
        *(large, large.T, large[:3, ::2], np.array(1, "f2"), np.empty((0, 2), "i1")),
        *(np.array(["a", "bc"]), np.array([[1, "a"], [None, 2]]), np.arange(3).astype(">i4")),
        *(np.zeros(2, [("a", "f4"), ("b", "i2", 2)]), np.array(["2020"], "M8[D]")),
    ]:
        (back,), _ = toy.echo(array)
        np.testing.assert_array_equal(back, array, strict=True)
        assert back.flags.writeable and not np.shares_memory(back, array)
    thing = toy.Thing()
    thing.inner = large
    thing.point_at("input", np.full(1000, 7, np.uint8))
    toy.echo(large * 0, np.zeros(1000, np.uint8))
    assert (thing.inner == large).all() and thing.pointed_at() == b"\7" * 1000
    assert np.asarray(toy.Raw()).tolist() == [0, 1, 2]


def test_an_openvino_tensor_crosses_by_value(toy):
    ov = pytest.importorskip("openvino")
    packed = ov.Tensor(ov.Type.u4, [3])
    packed.data[:] = 5
    for tensor in ov.Tensor(np.eye(2, dtype="f")), packed, ov.Tensor(np.array([True])):
        (back,), _ = toy.echo(tensor)
        assert (back.element_type, back.shape) == (tensor.element_type, tensor.shape)
        assert type(back) is ov.Tensor and (back.data == tensor.data).all()
    assert toy.echo(ov.Tensor(["a", "é"]))[0][0].str_data.tolist() == ["a", "é"]


def test_attributes(toy):
    thing = toy.Thing.create()
    thing.inner.name = "renamed"
    assert (str(thing.inner), f"{thing}", type(thing).__name__) == ("a renamed", "a outer", "Thing")
    assert thing.inner is thing.inner is toy.echo([thing.inner])[0][0][0]
    assert isinstance(thing, toy.Thing) and not isinstance(threading.Lock(), toy.Thing)
    assert thing.close() == "the library's own" and not hasattr(thing, "link")
    thing.close = 3
    assert thing.close == 3 and "child" in dir(thing) and not callable(thing)
    del thing.inner
    assert not hasattr(thing, "inner") and thing != threading.Lock() and {thing: 1}[thing]
    assert toy.call(lambda: toy.Status.STOP) is toy.Status(1) is toy.Status["STOP"]
    assert toy.echo({toy.Status.STOP: 1})[0][0] == {toy.Status.STOP: 1}
    assert [each.name for each in toy.Status] == ["RUNNING", "STOP"]


def test_operators(toy):
    vector = toy.Vector(1, 2)
    vector[0] = 3
    assert (len(vector), list(vector), vector[-1:], 3 in vector) == (2, [3, 2], [2], True)
    assert vector and not toy.Vector() and vector != [3, 2]
    assert vector + vector == 2 * vector == copy.deepcopy(2 * vector) != copy.copy(vector)
    for mistake in hash, lambda v: v * 2, lambda v: v < v, int:
        with pytest.raises(TypeError):
            mistake(vector)


def test_with(toy):
    with toy.forgiving() as thing:
        assert thing.name == "entered"
        raise KeyError(threading.Lock())
    with pytest.raises(ZeroDivisionError), toy.forgiving():
        _ = 1 / 0


def test_an_object_goes_with_its_last_proxy_and_after_those_made_from_it(toy):
    model = toy.Thing("model")
    child = toy.Thing("user", model).child()
    toy.freed = []
    del model
    assert toy.freed == []
    del child
    assert toy.freed == ["child", "user", "model"]


def test_the_working_folder_follows_the_application(pool, tmp_path, monkeypatch):
    remote = pool.import_module("os")
    monkeypatch.chdir(tmp_path)
    assert remote.getcwd() == os.getcwd()
    with contextlib.chdir(".."):
        safeort.InferenceSession(add(1), isolated=pool).close()
    assert remote.getcwd() == os.getcwd()


def test_exceptions(toy):
    with pytest.raises(toy.ToyError, match=r"^code 7: no good$") as found:
        toy.fail()
    assert isinstance(found.value, ValueError) and (found.value.code, *found.value.args) == (7, 7)
    assert "raise ToyError(7" in "".join(traceback.format_exception(found.value))
    with pytest.raises(FileNotFoundError) as found:
        toy.hang("/no/such/file")
    assert (found.value.errno, found.value.filename) == (2, "/no/such/file")
    with pytest.raises(queue.Empty):
        toy.gate.get_nowait()
    with pytest.raises(SystemExit):
        toy.call(toy.os.sys.exit, 3)


def test_a_callback_runs_on_the_calling_thread_and_can_call_in(toy):
    def outer(thing):
        assert threading.current_thread() is threading.main_thread()
        return thing.locked(lambda same: (same is thing, np.ones(1 << 18)))  # the lock is held

    same, array = toy.Thing().locked(outer)
    assert same and array.sum() == 1 << 18
    assert toy.call(dict, a=1) == toy.call(lambda **keywords: keywords, a=1) == {"a": 1}
    assert toy.echo(outer)[0][0] is outer


def test_callbacks_from_the_librarys_threads_run_at_once_and_can_call_in(toy):
    barrier = threading.Barrier(3, timeout=60)

    def meet(index):
        barrier.wait()
        return toy.thread(), toy.call(lambda: index)

    threads, indices = zip(*toy.call_on_threads(meet, 3), strict=True)
    assert indices == (0, 1, 2) and len({*threads, toy.thread()}) == 4


@pytest.mark.parametrize("how", ["call", "call_on_threads"])
def test_a_callbacks_exception_goes_back(toy, how):
    class OwnError(KeyError):
        pass

    error = OwnError("mine")

    def fail(*_):
        raise error

    assert toy.caught(fail) == ("OwnError", "'mine'")
    with pytest.raises(OwnError) as found:
        getattr(toy, how)(fail)
    assert found.value is error
    with pytest.raises(safeort.UnsupportedError, match="Pass plain data"):
        getattr(toy, how)(lambda *_: threading.Lock())


def test_a_function_that_the_library_keeps_is_called_later_and_then_released(toy):
    heard = queue.Queue()
    toy.subscribe(heard.put)
    toy.publish_later()
    toy.gate.put("news")
    assert heard.get(timeout=60) == "news"
    toy.unsubscribe(heard.put)
    gone = weakref.ref(heard)
    del heard
    until(lambda: gone() is None)


def test_many_threads(toy):
    def work(n):
        return toy.call(lambda: list(toy.Vector(n) + toy.Vector(np.full(n, n).sum())))

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(work, range(60))) == [[n, n * n] for n in range(60)]


def test_what_cannot_work_names_the_remedy(toy):
    with pytest.raises(safeort.UnsupportedError, match="Pass a function"):

        class Listener(toy.Thing):
            pass

    for proxy in toy, toy.Thing(), toy.Thing:
        with pytest.raises(safeort.UnsupportedError, match="Pickle the plain data"):
            pickle.dumps(proxy)
    with pytest.raises(safeort.UnsupportedError, match="Pass plain data"):
        toy.echo(n for n in "ab")
    with safeort.WorkerPool() as other, pytest.raises(safeort.UnsupportedError, match="same pool"):
        toy.echo([other.import_module("toy").Thing()])


def test_types_that_stand_for_a_dtype_cross_by_value(toy):
    assert toy.np.zeros(1, "f").dtype == toy.np.float32
    for cls in np.float32, np.bool_, bool, int:
        assert toy.echo(cls)[0][0] is cls


def test_an_exception_keeps_its_slots(toy):
    with pytest.raises(np.exceptions.AxisError, match="axis 3 is out of bounds"):
        toy.np.sum(np.zeros(2), axis=3)


def test_a_thread_keeps_its_thread_in_the_worker(toy):
    mine, entered, leave = toy.thread(), threading.Event(), threading.Event()
    other = Background(toy.call, lambda: entered.set() or leave.wait(60))
    assert entered.wait(60)
    meanwhile = toy.thread()
    leave.set()
    other.result()
    assert mine == meanwhile == toy.thread()


def test_a_function_does_not_keep_the_arrays_of_all_its_calls(toy):
    for n in range(5):
        toy.save(f"frame{n}", np.ones(2))
    assert toy.arrays_alive() == 1


def test_a_module_is_found_where_the_application_would_find_it(pool, tmp_path, monkeypatch):
    (tmp_path / "colorsys.py").write_text("mine = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert pool.import_module("colorsys").mine
