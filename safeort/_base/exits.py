"""One exit handler for all of safeort.

It is registered at import, however late the modules that use it are, so that the handlers which
the application registers afterwards run first, and can still use their sessions.
"""

import atexit
from collections.abc import Callable

handlers: list[Callable[[], object]] = []  # the last runs first


def _run() -> None:
    if handlers:
        try:
            handlers.pop()()
        finally:
            _run()


def register() -> None:
    atexit.register(_run)
