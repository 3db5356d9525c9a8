"""The methods of onnxruntime's session other than its runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safeort._base import vendors
from safeort._base.raw_errors import translate
from safeort._model.plain import Json
from safeort._runtimes import failures
from safeort._runtimes.onnxruntime import providers
from safeort.errors import InferenceError, UnsupportedError


def call(
    session: Any, method: str, arguments: tuple[object, ...], keep: Callable[[object], object]
) -> object:
    """`keep` is given each value that is made on a device."""
    if not hasattr(session, method):
        version = vendors.onnxruntime().__version__
        raise UnsupportedError(f"onnxruntime {version} has no {method}(). Upgrade it.")
    try:
        if method == "set_tuning_results":
            session.set_tuning_results(arguments[0], error_on_invalid=arguments[1])
            return None
        if method.startswith("create_"):
            return keep(getattr(session, method)(*arguments))
        if method in _PLAIN:
            return _PLAIN[method](getattr(session, method)(*arguments))
        return getattr(session, method)(*arguments)
    except Exception as error:
        del session, keep  # or an error that the caller keeps would keep them after a close
        message = f"{method}() failed: {failures.describe(error)}"
        raise translate(InferenceError, message, error) from error


def _memory_infos(infos: Any) -> list[Json]:
    numbers = ("device_id", "mem_type", "allocator_type", "device_mem_type", "device_vendor_id")
    return [{"name": info.name} | {n: int(getattr(info, n)) for n in numbers} for info in infos]


def _assignments(subgraphs: Any) -> list[Json]:
    fields = ("name", "op_type", "domain")
    return [
        {
            "ep_name": subgraph.ep_name,
            "nodes": [{f: getattr(node, f) for f in fields} for node in subgraph.get_nodes()],
        }
        for subgraph in subgraphs
    ]


# These results point into the session, so they leave as copies.
_PLAIN: dict[str, Callable[[object], object]] = {
    "get_input_memory_infos": _memory_infos,
    "get_output_memory_infos": _memory_infos,
    "get_input_epdevices": lambda found: [d and providers.describe_device(d) for d in found],
    "get_provider_graph_assignment_info": _assignments,
}
