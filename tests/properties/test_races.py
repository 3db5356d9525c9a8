"""Pin, swap and close, with a thread switch forced at every line of the code that decides them.

A stand-in backend notices what a real one would answer with a crash: being used after it is freed,
or being freed under a call. Then the same race is run on broken copies of the gate, to show that
it would notice.
"""

import inspect
import random
import sys
import time

import pytest

import safeort
from safeort._engine import gate
from safeort._engine.admission import loader
from safeort._model.signature import Placement, Signature
from safeort._runtimes import protocol

from support import Background
from support.models import add

MUTATIONS = {
    "no recheck after the pin": (
        "            pins[pin] = get_ident()\n            backend = self.open\n",
        "            backend = self.open\n            pins[pin] = get_ident()\n",
    ),
    "no drain": ("while self.callers():", "while False:"),
}


def race(monkeypatch, seed):
    """Returns the promises that were broken."""
    broken, backends, rng = [], [], random.Random(seed)

    class Backend(protocol.Backend):
        signature, placement = Signature((), (), (), {}), Placement("cpu", {})

        def __init__(self, *_):
            self.calls, self.freed = [], 0
            backends.append(self)

        def run(self, *_):
            self.calls.append(1)
            time.sleep(rng.choice([0, 0.002]))
            if self.freed:
                broken.append("a call outlived its backend")
            self.calls.pop()
            return [self]

        def close(self, wait):
            self.freed += 1

        def cancel(self):
            pass

    def switch(frame, event, _):
        if not frame.f_globals["__name__"].startswith(
            ("safeort._engine", "safeort._api.onnxruntime.run")
        ):
            return None
        if rng.random() < 0.2:
            time.sleep(rng.choice([0, 0, 0, 0.001]))
        return switch

    def traced(work):
        def start():
            sys.settrace(switch)
            try:
                while True:
                    work()
            except safeort.ClosedError:
                pass

        return Background(start)

    def borrow():
        with session.borrow() as pinned:
            if pinned.run(None, {}) != pinned.run(None, {}):
                broken.append("a borrow saw two models")

    monkeypatch.setattr(loader, "_pinned", lambda *_: loader.Gate(Backend()))
    session = safeort.InferenceSession(SOURCE)
    threads = [traced(lambda: session.run(None, {})) for _ in range(3)]
    threads += [traced(borrow) for _ in range(seed % 2)]
    for _ in range(6):
        (old,) = session.run(None, {})
        time.sleep(rng.random() * 0.003)
        session.swap(SOURCE)
        if not seed % 2 and (old.calls or not old.freed):
            broken.append("swap returned before the old model was drained")
    threads.append(traced(lambda: session.swap(SOURCE)))
    time.sleep(rng.random() * 0.02)
    session.close()
    if any(backend.calls for backend in backends):
        broken.append("close returned with a call in flight")
    for thread in threads:
        thread.result()
    return broken + [f"freed {b.freed} times" for b in backends if b.freed != 1]


SOURCE = add(1)


def test_no_interleaving_breaks_a_promise(monkeypatch):
    assert [problem for seed in range(40) for problem in race(monkeypatch, seed)] == []


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_the_race_catches_a_broken_gate(monkeypatch, mutation):
    text = inspect.getsource(gate.Gate)
    old, new = MUTATIONS[mutation]
    assert old in text
    text = text.replace(old, new)
    namespace = dict(vars(gate))
    exec("from __future__ import annotations\n" + text, namespace)
    monkeypatch.setattr(loader, "Gate", namespace["Gate"])
    assert any(race(monkeypatch, seed) for seed in range(300))
