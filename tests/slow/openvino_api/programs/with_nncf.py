"""NNCF compresses weights by running small OpenVINO models of its own, some with 4-bit outputs."""

import logging
import zlib
from contextlib import redirect_stdout
from io import StringIO

import nncf
import numpy as np
import openvino as ov
from openvino import opset13 as ops

nncf.set_log_level(logging.ERROR)
random = np.random.default_rng(0)
X = random.normal(size=(1, 4, 256)).astype("f")
WEIGHTS = random.normal(size=(2, 256, 256)).astype("f")  # it leaves smaller ones to numpy


def network():
    y = x = ops.parameter(X.shape, np.float32, name="x")
    for weights in WEIGHTS:
        y = ops.matmul(y, ops.constant(weights), False, True)
    return ov.Model([y], [x])


def checksum(model):
    constants = [op for op in model.get_ordered_ops() if op.get_type_name() == "Constant"]
    return zlib.crc32(b"".join(constant.data.tobytes() for constant in constants))


for name in ("INT8_ASYM", "INT4_SYM", "NF4"):
    with redirect_stdout(StringIO()):  # its progress bar shows times
        model = nncf.compress_weights(network(), mode=nncf.CompressWeightsMode[name])
    print(name, checksum(model), ov.compile_model(model, "CPU")(X)[0][0, 0, :4].tolist())

with redirect_stdout(StringIO()):
    model = nncf.quantize(network(), nncf.Dataset([X, -X]), subset_size=2)
print(checksum(model), ov.compile_model(model, "CPU")(X)[0][0, 0, :4].tolist())
