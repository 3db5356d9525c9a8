"""Saying on stderr what a slow command is doing."""

from __future__ import annotations

import sys


class Progress:
    """On a terminal, one line that changes and is wiped. Elsewhere, a line for each stage."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._stage = self._shown = ""

    def stage(self, text: str) -> None:
        self._stage = text
        if self._live:
            self._show(f"{text}...")
        else:
            self.say(f"{text}...")

    def advance(self, fraction: float) -> None:
        if self._live:
            self._show(f"{self._stage} [{'#' * int(20 * fraction):20}] {fraction:4.0%}")

    def say(self, line: str) -> None:
        self.wipe()
        print(line, file=sys.stderr, flush=True)

    def wipe(self) -> None:
        if self._shown:
            self._show("")

    def _show(self, text: str) -> None:
        print(f"\r{text:{len(self._shown)}}", end="\r", file=sys.stderr, flush=True)
        self._shown = text
