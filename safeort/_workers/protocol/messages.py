"""Everything that a host and a worker say to each other.

A worker keeps one table of objects: models, shared memory, companions, adapters and values on a
device. Messages name them by number. The host's numbers are positive and the worker's negative.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from safeort._model.recipe import Recipe, Target
from safeort._model.settings import ProcessSettings, Settings

numbers = itertools.count(1)

# A tensor in shared memory: that memory's number (0 for the lane's page), an offset, a shape and
# numpy's code for its type. A plain tuple, because a decoder sends over a hundred with each token.
Spot = tuple[int, int, tuple[int, ...], str]


class Ref(NamedTuple):
    number: int


# On the control channel. None of these has a reply.


class Start(NamedTuple):
    settings: ProcessSettings
    initializer: bytes | None  # pickled apart, so that a failure to import it can be reported
    runtimes: tuple[str, ...]  # to import now, since a load will need them


class Open(NamedTuple):
    """Serve a new lane, on a thread of its own."""

    lane: int
    channel: Any
    page: Any


class Cancel(NamedTuple):
    lane: int


class Forget(NamedTuple):
    number: int


# Objects that a request brings along for the table.


class Memory(NamedTuple):
    token: Any
    size: int


class NewCompanion(NamedTuple):
    own_state: bool


class NewAdapter(NamedTuple):
    data: bytes


Newcomer = Memory | NewCompanion | NewAdapter


# On a lane. Each has one reply.


class Load(NamedTuple):
    model: int
    recipe: Recipe
    target: Target
    settings: ProcessSettings


class Run(NamedTuple):
    model: int
    names: list[str] | None
    places: dict[str, Any] | None  # for `run_into`: a Spot, a Ref, an OnDevice or None for each
    feed: dict[str, Any]
    options: Settings | None  # with Refs for its adapters
    companion: int
    rehearse: bool  # the same will probably be asked again, so keep it as a routine
    stoppable: bool  # and that routine needs a Control
    guessed: str = ""  # if the places are a forecast's: the backend's method that was asked for


class Warm(NamedTuple):
    model: int
    feed: dict[str, Any]


class Invoke(NamedTuple):
    model: int
    method: str
    arguments: tuple[Any, ...]
    companion: int = 0


class Read(NamedTuple):
    """Copy a value from its device."""

    value: int


class Write(NamedTuple):
    value: int
    source: Any


class Drop(NamedTuple):
    model: int


class Apply(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...] = ()


class Collect(NamedTuple):
    """Send the outcome of a routine that didn't go as usual."""


class Room(NamedTuple):
    """Where to put the last reply's large tensors. The reply is the bytes of those with no spot."""

    spots: list[Spot | None]


Body = Load | Warm | Run | Invoke | Read | Write | Drop | Apply | Collect | Room


class Request(NamedTuple):
    body: Body
    newcomers: dict[int, Newcomer]


# Replies, which travel as JSON.


class Done(NamedTuple):
    values: list[Any]  # each as a tree; see `replies`
    large: list[tuple[str, tuple[int, ...]]]  # the type and shape of each tensor that needs Room


class Failed(NamedTuple):
    name: str
    message: str
    raw: tuple[str, ...]
    fault: str | None
