"""Replacing a pool's workers while a model loads, or when the new worker can't do its job."""

import contextlib
import threading

import pytest

from safeort import DeadlineError, SafeOrtError, WorkerPool

from support import Background, children, initializers, kill, until
from support.models import FEED, LOOP, add, turns


@pytest.fixture
def pool():
    with WorkerPool() as pool:
        yield pool
        pool.close(timeout=0)


@pytest.mark.parametrize("by", ["constructor", pytest.param("swap", marks=pytest.mark.slow)])
def test_a_restart_during_a_warmup_returns_and_leaves_one_worker(make, pool, by):
    others, warming = children() - set(pool.pids), threading.Event()

    def on_progress(stage, device):
        if stage == "warming":
            warming.set()

    def load():
        settings = {"warmup": turns(200_000), "on_progress": on_progress}
        if by == "constructor":
            return make(LOOP, isolated=pool, **settings)
        session = make(add(1), isolated=pool)
        session.swap(LOOP, **settings)
        return session

    loading = Background(load)
    assert warming.wait(30)
    for _ in range(2):
        Background(pool.restart).result(15)
        assert loading.result().run(None, turns(1))[0][0] == 1
    until(lambda: len(children() - others) == 1, 15)


def test_a_restart_keeps_a_worker_whose_model_cannot_be_loaded_again(make, pool, tmp_path):
    (tmp_path / "m.onnx").write_bytes(add(1))
    session = make(tmp_path / "m.onnx", isolated=pool, copy_model=False)
    (tmp_path / "m.onnx").unlink()
    with contextlib.suppress(SafeOrtError):
        pool.restart()
    assert session.run(None, FEED)[0][0] == 1


@pytest.fixture
def hanging_pool(tmp_path):
    """A pool whose new workers hang in their initializer while `tmp_path / "obstacle"` exists."""
    variables = {"OBSTACLE": tmp_path / "obstacle"}
    with WorkerPool(
        initializer=initializers.hang_while_the_file_exists, variables=variables
    ) as pool:
        yield pool
        variables["OBSTACLE"].unlink(missing_ok=True)
        pool.close(timeout=0)


def test_load_timeout_ends_a_restart_whose_initializer_hangs(make, hanging_pool, tmp_path):
    session = make(add(1), isolated=hanging_pool, load_timeout=1.5)
    (tmp_path / "obstacle").touch()
    with contextlib.suppress(SafeOrtError):
        Background(hanging_pool.restart).result(15)
    assert session.run(None, FEED)[0][0] == 1  # the old worker still serves


@pytest.mark.slow
def test_load_timeout_ends_a_wait_for_a_replacement_whose_initializer_hangs(
    make, hanging_pool, tmp_path
):
    session = make(add(1), isolated=hanging_pool, load_timeout=2)
    (tmp_path / "obstacle").touch()
    kill(hanging_pool.pids[0])
    with pytest.raises(DeadlineError):
        Background(session.run, None, FEED).result(15)
    (tmp_path / "obstacle").unlink()
    assert Background(session.run, None, FEED).result(15)[0][0] == 1
