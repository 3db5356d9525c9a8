"""The keywords that functions take as `**settings`, spelled out for editors and type checkers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypedDict

from safeort._api.environment import Environment
from safeort._api.onnxruntime.runnable import ModelRef
from safeort._api.pool import WorkerPool
from safeort._engine.events import Event
from safeort._model.recipe import Verify

Isolation = bool | Literal["auto"] | WorkerPool
# mypy types a list that mixes names and pairs as a list of sequences.
Providers = Sequence[str | tuple[str, Mapping[str, object]] | Sequence[object]]


class OnnxRuntimeKeywords(TypedDict, total=False):
    enable_fallback: int | str
    disabled_optimizers: Iterable[str] | None
    read_config_from_model: int | str


class _Settings(OnnxRuntimeKeywords, total=False):
    sess_options: object
    providers: Providers | None
    provider_options: Sequence[Mapping[str, object]] | None
    device: str | Sequence[str] | None
    workers: int
    retries: int
    timeout: float | None
    load_timeout: float | None
    idle_timeout: float | None
    copy_model: bool
    name: str | None
    verify: Verify
    choose: Literal["first", "fastest"]
    start_on: str | None
    on_progress: Callable[[str, str], object] | None


class LoadSettings(_Settings, total=False):
    isolated: Isolation


class SwapArguments(LoadSettings, total=False):
    warmup: Mapping[str, object] | None
    validate: Callable[[ModelRef], object] | None
    same_signature: bool


class SessionDefaults(_Settings, total=False):
    warmup: Mapping[str, object] | None
    env: Environment | None
    on_event: Callable[[Event], object] | None
