"""The pickled form of recipes and options.

It is made of builtins and numpy arrays only, so that it outlives any change to our own classes.
To change it, raise VERSION, go on reading the older versions, and keep their test fixtures.
Version 1 has no `in_place`, and each earlier version has fewer fields in its plan.
"""

from __future__ import annotations

from typing import Any

from safeort._model.files.blob import Blob
from safeort._model.files.snapshot import Snapshot
from safeort._model.files.sources import Places
from safeort._model.recipe import Plan, PoolSettings, Recipe, portable, refuse_addresses
from safeort._model.settings import Settings
from safeort.errors import UnsupportedError

VERSION = 3


def check(state: dict[str, Any]) -> dict[str, Any]:
    if state.get("version") not in range(1, VERSION + 1):
        raise UnsupportedError(
            f"This pickle has format version {state.get('version')!r}, and this safeort reads up "
            f"to {VERSION}. Upgrade safeort to open it."
        )
    return state


def dump_settings(settings: Settings) -> dict[str, object]:
    refuse_addresses((), settings, "in a pickle")
    values, entries, calls, _ = portable(settings, "in a pickle")
    return {"values": values, "entries": entries, "calls": calls}


def load_settings(state: dict[str, Any]) -> Settings:
    return Settings(state["values"], state["entries"], state["calls"])


def dump_recipe(recipe: Recipe) -> dict[str, object]:
    snapshot, plan = recipe
    refuse_addresses(plan.providers or (), plan.options, "in a pickle")
    if not snapshot.copied:  # whoever opens the pickle may not have the files
        snapshot = snapshot.copy()
    plan = plan.bare()._replace(cwd=None)
    in_place = snapshot.origin, snapshot.stamps, snapshot.places.weights
    return {
        "format": snapshot.format,
        "model": snapshot.model.read(),
        "weights": snapshot.weights.read(),
        "files": snapshot.files,
        "nested": snapshot.nested,
        "path": snapshot.path,
        "in_place": None if snapshot.copied else in_place,
        "plan": plan._asdict()
        | {"options": dump_settings(plan.options), "pool": plan.pool._asdict()},
    }


def load_recipe(state: dict[str, Any]) -> Recipe:
    model = Blob.of(state["model"]) if state["path"] is None else _on_disk(state["model"])
    # An IR with no path came from memory, weights and all.
    secret = state["path"] is None and state["format"] == "ir"
    weights = Blob.of(state["weights"]) if secret else _on_disk(state["weights"])
    snapshot = Snapshot(
        state["format"], model, weights, state["files"], state["nested"], state["path"], {}
    )
    if in_place := state.get("in_place"):
        origin, stamps, folder = in_place
        snapshot = snapshot._replace(
            copied=False, origin=origin, stamps=stamps, places=Places(folder)
        )
    options = load_settings(state["plan"]["options"])
    pool = PoolSettings(**state["plan"].get("pool", {}))
    return Recipe(snapshot, Plan(**state["plan"] | {"options": options, "pool": pool}))


def _on_disk(data: bytes) -> Blob:
    return Blob.join([data], len(data))[0]
