"""Replaying what a program asked of its `safeort.openvino.Core`, wherever the model is loaded.

A recipe's options hold those calls with plain arguments: any that configured the Core, and then one
that compiles or imports the model.
"""

from __future__ import annotations

import io
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from safeort._base import vendors
from safeort._model.files import in_memory
from safeort._model.recipe import Target
from safeort._model.settings import Calls, Settings
from safeort._runtimes.failures import describe
from safeort._runtimes.openvino import cache, core, properties
from safeort._runtimes.openvino.native_types import (
    Compiled,
    Core,
)

_CONFIGURING = ("set_property", "add_extension")
_LOADING = ("compile_model", "import_model")
CALLS = _CONFIGURING + _LOADING


class Compilation(NamedTuple):
    method: str
    virtual: str  # such as "AUTO", or empty for a device by itself
    members: tuple[str, ...]  # each has passed its probe
    config: object
    cache_dir: str  # the Core's own, for this device

    def device(self, target: Target) -> str:
        """The name to give OpenVINO. AUTO leaves out the devices that the model has left."""
        if target.fake:
            return f"{self.virtual}:CPU".lstrip(":")
        members, wanted = list(self.members), target.name.partition(":")[2]
        while self.virtual == "AUTO" and len(members) > 1 and hardware(members[0]) != wanted:
            del members[0]
        return f"{self.virtual}:{','.join(members)}".lstrip(":")

    def bind(self, ov_core: Core, source: Any, target: Target) -> Callable[[], Compiled]:
        """`source` is a model, or the bytes of one that was exported."""
        device, config = self.device(target), properties.native(self.config)
        if self.method == "import_model":
            return lambda: ov_core.import_model(io.BytesIO(source), device, config)
        if folder := config.get("CACHE_DIR", self.cache_dir):
            # This only spreads models over folders: OpenVINO tells those in one folder apart.
            outline = [str(port.partial_shape) for port in (*source.inputs, *source.outputs)]
            identity = f"{zlib.crc32(repr((outline, len(source.get_ops()))).encode()):08x}"
            config["CACHE_DIR"] = folder
            return lambda: cache.compile_model(ov_core, source, device, config, identity)
        return lambda: ov_core.compile_model(source, device, config)


def hardware(member: str) -> str:
    """The "GPU.1" of "BATCH:GPU.1(4)"."""
    return member.rpartition(":")[2].partition("(")[0]


def asked(options: Settings) -> Compilation | None:
    """None for an InferenceSession's options."""
    return next((Compilation(m, *given) for m, given in options.calls if m in _LOADING), None)


def lease_for(calls: Calls) -> core.Lease:
    """A Core that was configured is not shared, so that its settings reach no other model."""
    lease = core.lease()
    configuring = [call for call in calls if call[0] in _CONFIGURING]
    if configuring:
        lease = core.Lease()
    for method, arguments in configuring:
        getattr(lease.core, method)(*map(properties.native, arguments))
    return lease


def query(
    calls: Calls, method: str, arguments: object, ir: tuple[bytes, bytes] | None
) -> list[object]:
    """In a throwaway worker: a Core's answer, or else its complaint."""
    ov, ov_core = vendors.openvino(), lease_for(calls).core
    given = list(properties.native(arguments))
    try:
        if ir is not None:
            model = ov_core.read_model(ir[0], ov.Tensor(np.frombuffer(ir[1], np.uint8)))
            given.insert(0, in_memory.restore(model))
        return [properties.plain(getattr(ov_core, method)(*given)), None]
    except (RuntimeError, TypeError) as error:
        return [None, describe(error)]
