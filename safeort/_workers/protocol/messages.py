"""Everything that a host and a worker say to each other.

A worker keeps one table of objects: models, shared memory, companions, adapters, values on a
device and libraries' objects. Messages name them by number. The host's numbers are positive and the
worker's negative.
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


class Operate(NamedTuple):
    """Do something with a library's object. The reply is its outcome, or else a callback.
    A result that is a scalar may come as that scalar's JSON alone."""

    operation: str  # "import", or a special method's name
    # Its arguments and keywords, pickled apart, since they refer to the table. If they are all
    # scalars, it is a reference to the first argument, the other arguments, and the keywords.
    payload: bytes | tuple[tuple[str, object], tuple[object, ...], dict[str, object]]
    dropped: list[int]  # objects to free first
    folder: str | None


class Resume(NamedTuple):
    """A callback's outcome. The reply is the next callback, or the outcome of their call."""

    payload: bytes  # whether it raised, and what it raised or returned


class Listen(NamedTuple):
    """The reply is a callback from one of a library's own threads, if one comes soon."""


def resolve(kind: str, key: object) -> object:
    """Marks a reference in a payload. The worker's unpickler calls its own function instead."""
    raise TypeError("Only a worker can open this pickle.")


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_OTHERS = """call len getitem setitem delitem contains iter next reversed enter exit lt le gt ge
    hash neg pos abs invert int float complex index round trunc floor ceil bytes fspath array await
    instancecheck subclasscheck"""
# Those that a proxy has if its object has them.
SPECIAL_METHODS = frozenset(
    [f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")]
    + [f"__{name}__" for name in _OTHERS.split()]
)

Body = Load | Run | Invoke | Read | Write | Drop | Apply | Fail | Room | Operate | Resume | Listen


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
