"""Show a model's signature and run it once."""

from __future__ import annotations

import argparse
import time
import zipfile
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from safeort._api.onnxruntime.session import InferenceSession
from safeort._cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_isolated(parser)
    parser.add_argument("--timeout", type=common.seconds, metavar="SECONDS", help="for the run")
    parser.add_argument("-o", "--output", metavar="FILE.npz", help="save the outputs here")


def main(options: argparse.Namespace) -> int:
    if options.output and not options.output.lower().endswith(".npz"):
        raise common.UsageError("The outputs are saved together, so the file must end in .npz.")
    with InferenceSession(
        options.model, device=options.device, isolated=options.isolated, timeout=options.timeout
    ) as session:
        mode = "isolated" if session.worker_pids else "in-process"
        print(f"{options.model} on {session.device}, {mode}")
        ports = {"input": session.get_inputs(), "output": session.get_outputs()}
        width = max(len(port.name) for each in ports.values() for port in each)
        for kind, each in ports.items():
            for port in each:
                shape = ", ".join("?" if size is None else str(size) for size in port.shape)
                print(f"  {kind:6}  {port.name:{width}}  {port.type} [{shape}]")
        feed = common.make_feed(ports["input"], options)
        start = time.perf_counter()
        results = dict(zip(session.output_names, session.run(None, feed), strict=True))
        elapsed = time.perf_counter() - start
    generated = [name for name in feed if name not in dict(options.input or ())]
    note = f", with generated values for {', '.join(generated)}" if generated else ""
    print(f"\nRan in {elapsed * 1000:.2f} ms{note}.")
    if options.output:
        _save(options.output, results)
        print(f"Saved {', '.join(results)} to {options.output}")
        return 0
    with np.printoptions(threshold=60, precision=5, suppress=True):
        for name, value in results.items():
            kind = f"{value.dtype} {list(value.shape)}" if hasattr(value, "dtype") else "sequence"
            print(f"\n{name}: {kind}\n{value!s:.2000}")
    return 0


def _arrays(name: str, value: object) -> dict[str, ArrayLike]:
    """`value` as arrays that load without pickle: a sequence's items and a map's halves apart."""
    if isinstance(value, list):
        parts = [_arrays(f"{name}.{index}", item) for index, item in enumerate(value)]
        return {key: array for part in parts for key, array in part.items()}
    if isinstance(value, dict):
        return {f"{name}.keys": list(value), f"{name}.values": list(value.values())}
    if value is None:
        return {}
    array = np.asarray(value)
    return {name: array.astype(str) if array.dtype.hasobject else array}


def _save(path: str, results: Mapping[str, object]) -> None:
    try:  # not numpy.savez, which renames the file and takes the names as keywords
        with zipfile.ZipFile(path, "w") as archive:
            for output, value in results.items():
                for name, array in _arrays(output, value).items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                        np.save(file, array, allow_pickle=False)
    except OSError as error:
        raise common.UsageError(f'"{path}" can\'t be written: {error.strerror}.') from None
