"""The `safeort` logger, which costs nothing in a program that doesn't log."""

from __future__ import annotations

import sys


def log(level: str, message: str, **keywords: object) -> None:
    logging = sys.modules.get("logging")  # if nobody has imported it, nobody is listening
    if logging is not None and hasattr(logging, "NullHandler"):
        logger = logging.getLogger("safeort")
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())  # or Python would print our warnings
        getattr(logger, level)("%s", message, **keywords)
