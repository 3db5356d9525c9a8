"""Where in a model a wrong device first differs from the CPU."""

from __future__ import annotations

import importlib
import os
import tempfile
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from safeort._api.onnxruntime.session import InferenceSession
from safeort._api.options import SessionOptions
from safeort._base import vendors
from safeort._devices import comparison
from safeort._model import stability
from safeort._model.files.snapshot import capture
from safeort._model.values import Array


class Search(NamedTuple):
    reason: str  # a sentence, whether or not a node was found
    node: str | None = None  # its name, which may be empty
    operator: str | None = None
    output: str | None = None


def search(model: str, device: str, feed: Mapping[str, Array], timeout: float) -> Search:
    """Run a copy of the model that returns every node's outputs, there and on the CPU."""
    if capture(model, copy=False).format != "onnx":
        return Search("The first node that differs can be found only in a .onnx file.")
    if not vendors.installed("onnx"):
        return Search('To see the first node that differs, run `pip install "safeort[doctor]"`.')
    plain = SessionOptions()
    plain.graph_optimization_level = 0  # since the optimiser can be wrong too
    try:
        with plain, tempfile.TemporaryDirectory(prefix="safeort-") as folder:
            path = os.path.join(folder, "model.onnx")
            nodes = _expose(model, path)
            traits, results = stability.of(capture(path)), []
            for name, options in ((device, None), ("cpu", plain)):
                with InferenceSession(
                    path, options, device=name, isolated=True, load_timeout=timeout, timeout=timeout
                ) as session:
                    results.append(session.run(list(nodes), feed))
    except Exception as error:  # onnx has errors of its own, and none may cost the user the table
        cause = str(error).partition("\n")[0]
        return Search(f"The search for the first node that differs failed: {cause}")
    limit = comparison.TOLERANCES[traits.arithmetic]
    for (output, (node, operator)), got, want in zip(nodes.items(), *results, strict=True):
        with np.errstate(all="ignore"):
            found = comparison.compare(got, want, traits.of(output), limit)
        if found.outcome == "wrong":
            which = f"the {operator} {node!r}" if node else f"an unnamed {operator}"
            reason = f"The first node that differs is {which}: its output {output!r} {found.detail}"
            return Search(f"{reason}.", node, operator, output)
    return Search(
        "No node differs when each one's output is kept. The fault needs other inputs, or lies in "
        "nodes that the device fuses."
    )


def _expose(model: str, path: str) -> dict[str, tuple[str, str]]:
    """Save that copy. Returns the name and operator of the node behind each value, in order."""
    onnx = importlib.import_module("onnx")  # by name, so that no frozen application bundles it
    network = onnx.load(model, format="protobuf")
    graph = network.graph
    listed = {port.name for port in graph.output}
    used = listed.union(*(node.input for node in graph.node)) - {""}
    nodes = {
        output: (node.name, node.op_type)
        for node in graph.node
        for output in node.output
        if output in used and node.op_type != "Constant"
    }
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in nodes if name not in listed)
    onnx.save(network, path, save_as_external_data=True, location="weights")
    return nodes
