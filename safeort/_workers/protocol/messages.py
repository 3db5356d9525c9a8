"""Everything that a host and a worker say to each other.

A worker keeps one table of objects: models, shared memory, companions, adapters and values on a
device. Messages name them by number. The host's numbers are positive and the worker's negative.
"""

import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from safeort._model.recipe import Recipe, Target
from safeort._model.settings import ProcessSettings, Settings
from safeort._model.values import OnDevice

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


Attachment = Memory | NewCompanion | NewAdapter


# On a lane. Each has one reply.


class Load(NamedTuple):
    model: int
    recipe: Recipe
    target: Target
    settings: ProcessSettings


class Run(NamedTuple):
    """Prepare a call, and make it. If its results fit a pattern, the worker keeps it for repeats.

    A repeat has either inputs of the same "shapes", whose large tensors may lie somewhere else each
    time, or the very same "memory".
    """

    model: int
    names: list[str] | None
    places: dict[str, Spot | Ref | OnDevice | None] | None  # for `run_into`
    feed: dict[str, object]  # each as a Spot or a Ref, or else as it is
    options: Settings | None  # with Refs for its adapters
    companion: int
    guessed: Literal["", "run", "run_into"]  # if the places are a forecast's, what was asked for
    repeats: Literal["", "shapes", "memory"]


class Invoke(NamedTuple):
    model: int
    method: str
    arguments: tuple[object, ...]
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
    arguments: tuple[object, ...] = ()


class Fail(NamedTuple):
    """For safeort.testing."""

    how: str  # "crash" or "hang"


class Room(NamedTuple):
    """Where to put the last reply's large tensors. The reply is the bytes of those with no spot."""

    spots: list[Spot | None]


Body = Load | Run | Invoke | Read | Write | Drop | Apply | Fail | Room


class Envelope(NamedTuple):
    body: Body
    attachments: dict[int, Attachment]


# Replies, which travel as JSON.


class Done(NamedTuple):
    values: list[object]  # each as a tree; see `replies`
    large: list[tuple[str, tuple[int, ...]]]  # the type and shape of each tensor that needs Room


class Failed(NamedTuple):
    name: str
    message: str
    raw: tuple[str, ...]
    fault: str | None
