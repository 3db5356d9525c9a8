"""The type of data that can be written as JSON, or sent to another process as it is."""

from collections.abc import Mapping, Sequence

Json = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
