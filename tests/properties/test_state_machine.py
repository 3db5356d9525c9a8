"""Every public operation, in any order, beside a model of what should happen."""

import contextlib
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

import safeort
from safeort import ClosedError, MovedError, StaleHandleError, SwapError

from support import alive, kill, until
from support.models import FEED, add

MODELS = st.tuples(st.integers(0, 9), st.sampled_from("yz"))


@dataclass(eq=False)
class Owned:
    """What a session handle owns."""

    k: int
    output: str
    generation: int = 1
    error: type | None = None


@dataclass(eq=False)
class Held:
    real: object
    owned: Owned
    made_from: Owned | None = None  # a copy of `owned` as it was then
    error: type | None = None

    def expected(self):
        return self.error or self.owned.error


def expecting(error):
    return pytest.raises(error) if error else contextlib.nullcontext()


class Machine(RuleBasedStateMachine):
    sessions, borrows, names, bindings = map(Bundle, ("sessions", "borrows", "names", "bindings"))

    def __init__(self, isolated):
        super().__init__()
        self.pool = safeort.WorkerPool() if isolated == "pool" else None
        self.isolated = self.pool or isolated
        self.env, self.in_env = safeort.Environment(), []
        self.handles, self.pids = [], set()

    def keep(self, real, owned):
        self.handles.append(Held(real, owned, Owned(**vars(owned))))
        return self.handles[-1]

    @initialize(target=sessions, model=MODELS)
    def first(self, model):
        return self.open(model, True)

    @rule(target=sessions, model=MODELS, in_env=st.booleans())
    def open(self, model, in_env):
        k, output = model
        with expecting(in_env and self.env.closed and ClosedError):
            real = safeort.InferenceSession(
                add(k, y=output), isolated=self.isolated, env=self.env if in_env else None
            )
            owned = Owned(k, output)
            self.in_env += [owned] * in_env
            return self.keep(real, owned)
        return multiple()

    @rule(session=sessions, timeout=st.sampled_from([None, 60]))
    def run(self, session, timeout):
        with expecting(session.expected()):
            (y,) = session.real.run([session.owned.output], FEED, timeout=timeout)
            assert (y[0], session.real.generation) == (session.owned.k, session.owned.generation)

    @rule(session=sessions, model=MODELS, good=st.booleans())
    def swap(self, session, model, good):
        owned = session.owned
        with expecting(session.expected() or (not good and SwapError)):
            number = session.real.swap(add(model[0], y=model[1]), validate=lambda _: good)
            (owned.k, owned.output), owned.generation = model, owned.generation + 1
            assert number == owned.generation

    @rule(session=sessions, source=sessions)
    def assign(self, session, source):
        to, taken = session.owned, source.owned
        with expecting(session.expected() or source.expected() or (to is taken and SwapError)):
            session.real.swap(source.real)
            to.k, to.output, to.generation = taken.k, taken.output, to.generation + 1
            taken.error = source.error = MovedError

    @rule(target=sessions, session=sessions)
    def move(self, session):
        with expecting(session.expected()):
            heir = self.keep(session.real.move(), session.owned)
            session.error = MovedError
            return heir
        return multiple()

    @rule(session=sessions)
    def close(self, session):
        session.real.close()
        if not session.expected():
            session.owned.error = ClosedError

    @rule()
    def close_environment(self):
        self.env.close()
        for owned in self.in_env:
            owned.error = owned.error or ClosedError

    def derive(self, session, make):
        with expecting(session.expected()):
            return self.keep(make(session.real), session.owned)
        return multiple()

    @rule(target=borrows, session=sessions)
    def borrow(self, session):
        return self.derive(session, lambda real: real.borrow())

    @rule(target=bindings, session=sessions)
    def bind(self, session):
        return self.derive(session, lambda real: real.io_binding())

    @rule(target=names, session=sessions)
    def take_names(self, session):
        return self.derive(session, lambda real: real.output_names)

    @rule(borrow=borrows, close=st.booleans())
    def use_borrow(self, borrow, close):
        with expecting(borrow.expected()):
            assert borrow.real.run(borrow.real.output_names, FEED)[0][0] == borrow.made_from.k
            if close:
                borrow.real.close()
                borrow.error = ClosedError

    @rule(names=names)
    def use_names(self, names):
        stale = names.owned.output != names.made_from.output
        with expecting(names.expected() or (stale and StaleHandleError)):
            assert list(names.real) == [names.made_from.output]

    @rule(binding=bindings)
    def use_binding(self, binding):
        stale = binding.owned.generation != binding.made_from.generation
        with expecting(binding.expected() or (stale and StaleHandleError)):
            binding.real.bind_cpu_input("x", FEED["x"])
            binding.real.bind_output(binding.owned.output)
            (owner,) = [s for s in self.open_sessions() if s.owned is binding.owned]
            owner.real.run_with_iobinding(binding.real)
            assert binding.real.copy_outputs_to_cpu()[0][0] == binding.owned.k

    @rule(session=sessions)
    def kill_worker(self, session):
        for pid in () if session.expected() else session.real.worker_pids:
            kill(pid)
            until(lambda pid=pid: not alive(pid) and pid not in session.real.worker_pids)

    @rule()
    def restart_pool(self):
        if self.pool is not None:
            before = self.pool.pids
            self.pool.restart()
            assert not any(map(alive, before))

    @rule(session=sessions)
    def lose_device(self, session):
        if not session.expected():
            safeort.testing.lose_device(session.real)

    @rule(session=sessions)
    def go_idle(self, session):
        if not session.expected():  # what the idle timer does, without waiting for it
            model = session.real._safeort_resource.current.model
            model._unload(model.gate)
            assert session.real.worker_pids == ()

    def open_sessions(self):
        held = [h for h in self.handles if isinstance(h.real, safeort.InferenceSession)]
        return [h for h in held if not h.expected()]

    @invariant()
    def closed_is_truthful(self):
        for held in self.handles:
            if not isinstance(held.real, safeort.Names):
                assert held.real.closed == bool(held.expected())
        if self.pool is not None:
            assert set(self.pool.sessions) == {held.real for held in self.open_sessions()}
        self.pids.update(pid for held in self.open_sessions() for pid in held.real.worker_pids)

    def teardown(self):
        for held in [*self.handles, Held(self.env, None), Held(self.pool, None)]:
            getattr(held.real, "close", int)()
        until(lambda: not any(map(alive, self.pids)))


@pytest.mark.parametrize("isolated", [False, True, "pool"])
@pytest.mark.slow
def test_every_order_of_operations(isolated):
    run_state_machine_as_test(
        lambda: Machine(isolated),
        settings=settings(
            max_examples=4 if isolated else 80,
            stateful_step_count=30,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
