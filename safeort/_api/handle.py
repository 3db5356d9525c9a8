"""The behaviour that every handle shares: `with`, `close`, `closed`, `move` and a useful `repr`."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    NoReturn,
    Protocol,
    Self,
    SupportsIndex,
    TypeVar,
    overload,
)

from safeort._base import arguments, callers, finalizers
from safeort._engine.lease import Ending
from safeort._engine.slot import Slot
from safeort.errors import ClosedError

T = TypeVar("T")


class Resource(Protocol):
    """What a handle owns. It may be ended by its own owner too, as a borrow is by its session."""

    @property
    def ending(self) -> Ending | None: ...

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None: ...


R = TypeVar("R", bound=Resource)


class _Gone:
    """The resource of a moved-from or half-made handle, so that hot paths need no check."""

    def __init__(self, ending: Ending | None) -> None:
        self.ending = ending

    def close(self, *_: object, **__: object) -> None:
        """It owns nothing."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        if self.ending is None:
            raise ClosedError("This handle was never opened: its __init__ failed or wasn't called.")
        raise self.ending.error()


class shadowable(Generic[T]):  # noqa: N801 - it is used like `property`
    """A read-only property that an instance's own attribute of the same name may hide.

    Code written for raw sessions sets `session.device` and the like, so safeort never reads them.
    """

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get = get
        self.__doc__ = get.__doc__

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: object, owner: type | None = None) -> T | Self:
        return self if instance is None else self._get(instance)

    if TYPE_CHECKING:

        def __set__(self, instance: object, value: object) -> None: ...


class Birth:
    """Where a handle was made, and what has become of its resource. Outlives both."""

    watchers: ClassVar[dict[int, list[Birth]]] = {}  # for safeort.testing.no_leaks

    def __init__(self, noun: str, resource: Resource) -> None:
        self.noun = noun
        self.site = callers.call_site()
        self.resource = weakref.ref(resource)
        self.dropped = False
        for births in list(self.watchers.values()):
            births.append(self)


def _close_dropped(resource: Resource, ending: Ending, birth: Birth | None) -> None:
    if resource.ending is not None and resource.ending is not ending:
        return  # if it has this very ending, an earlier try was interrupted and must be finished
    resource.close(ending, None, False)
    if birth is not None and not birth.dropped:
        birth.dropped = True
        message = f"The {birth.noun} made at {birth.site} was never closed. Use `with` or close()."
        warnings.warn(message, ResourceWarning, stacklevel=3)


class Handle(finalizers.Finalized, Generic[R]):
    # Prefixed names, because users subclass handles and set attributes of their own.
    _safeort_noun: ClassVar[str]
    # A _Gone raises at any attribute. As a plain class attribute it would do so under tools that
    # inspect the class, as mock does.
    _safeort_resource: R = shadowable(lambda _: _Gone(None))  # type: ignore[assignment]
    _safeort_birth: Birth | None = None  # None for a handle that nobody is expected to close
    _safeort_quiet: ClassVar[bool] = False
    _safeort_closes_when_dropped = True  # False if something else owns the resource

    def _safeort_own(self, resource: R, *, quiet: bool = False) -> Self:
        previous, state = self._safeort_resource, vars(self)
        state.pop("_safeort_move", None)
        quiet = quiet or self._safeort_quiet
        state["_safeort_birth"] = None if quiet else Birth(self._safeort_noun, resource)
        self._safeort_adopt(resource)
        previous.close(self._safeort_ending("closed"))  # if __init__ was called a second time
        return self

    def _safeort_adopt(self, resource: R) -> None:
        if self._safeort_closes_when_dropped:
            birth = self._safeort_birth
            site = birth.site if birth else "an unknown place"
            ending = Ending("dropped", self._safeort_noun, site)
            finalizers.arm(self, functools.partial(_close_dropped, resource, ending, birth))
        vars(self)["_safeort_resource"] = resource
        if isinstance(resource, Slot):
            resource.handle = weakref.ref(self)

    def _safeort_live(self) -> R:
        resource = self._safeort_resource
        if resource.ending is not None:
            raise resource.ending.error()
        return resource

    def _safeort_ending(self, how: Literal["closed", "moved"]) -> Ending:
        return Ending(how, self._safeort_noun, callers.call_site())

    def _safeort_disown(self, ending: Ending | None = None) -> R:
        resource, ending = self._safeort_live(), ending or self._safeort_ending("moved")
        first = vars(self).setdefault("_safeort_move", ending)
        if first is not ending:  # another thread is moving it too
            raise first.error()
        vars(self)["_safeort_resource"] = _Gone(ending)
        finalizers.disarm(self)
        return resource

    def _safeort_blank(self) -> Self:
        return type(self).__new__(type(self))

    def _safeort_describe(self, resource: R) -> str:
        return "open"

    @shadowable
    def closed(self) -> bool:
        """Whether the handle has been closed or moved from."""
        resource = self._safeort_resource
        return isinstance(resource, _Gone) or resource.ending is not None

    def close(self, timeout: float | None = None) -> None:
        """Free what the handle owns. If that is a model, wait for its runs, and cancel them at
        `timeout`.

        It can be repeated, and called from any thread, callback or signal handler.
        """
        timeout = arguments.seconds("timeout", timeout, zero=True)
        self._safeort_resource.close(self._safeort_ending("closed"), timeout)

    def move(self) -> Self:
        """Hand ownership to a new handle. Any further use of this one raises MovedError."""
        heir, state = self._safeort_blank(), dict(vars(self))
        resource = self._safeort_disown()
        state.pop("_safeort_move", None)
        vars(heir).update(state)
        heir._safeort_adopt(resource)
        return heir

    def __enter__(self) -> Self:
        self._safeort_live()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        resource = self._safeort_resource
        if (ending := resource.ending) is not None:
            state = "closed at exit" if ending.how == "exit" else f"{ending.how} at {ending.site}"
        elif isinstance(resource, _Gone):
            state = "never opened"
        else:
            state = self._safeort_describe(resource)
        return f"<safeort.{self._safeort_noun} {state}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if not hasattr(self, "__setstate__"):
            raise TypeError(f"A {self._safeort_noun} can't be copied or pickled. Use move().")
        return super().__reduce_ex__(max(2, int(protocol)))
