"""Small real models, written in ONNX's text format."""

import contextlib
import hashlib
import os
from pathlib import Path

import numpy as np

X = np.arange(4, dtype=np.float32)
FEED = {"x": X}


def proto(graph, opset=19):
    from onnx import parser

    header = f'<ir_version: 9, opset_import: ["": {opset}, "ai.onnx.ml": 3]>\n'
    return parser.parse_model(header + graph)


def model(graph, opset=19):
    """Importing onnx takes a second, so the tests' many scripts share what has been parsed."""
    if not (folder := os.environ.get("SAFEORT_TEST_MODELS")):
        return proto(graph, opset).SerializeToString()
    path = Path(folder, hashlib.sha256(f"{opset} {graph}".encode()).hexdigest())
    with contextlib.suppress(OSError):
        return path.read_bytes()
    data, draft = proto(graph, opset).SerializeToString(), Path(folder, os.urandom(8).hex())
    with contextlib.suppress(OSError):
        draft.write_bytes(data)
        draft.replace(path)
    return data


def add(k, x="x", y="y"):
    """y = x + k"""
    return model(f"g (float[N] {x}) => (float[N] {y}) <float[1] k = {{{k}}}> {{{y} = Add({x}, k)}}")


def tagged(k):
    """Two outputs that both give away which model made them."""
    return model(
        f"g (float[N] x) => (float[N] y, float[N] z) <float[1] k = {{{k}}}>"
        "{y = Add(x, k) z = Sub(x, k)}"
    )


def identity(kind="float[N]"):
    return model(f"g ({kind} x) => ({kind} y) {{y = Identity(x)}}")


TWO_INPUTS = model(
    "g (float[N, 3] image, int64[N] ids) => (float[N, 3] y, int64[N] twice)"
    "{y = Relu(image) twice = Add(ids, ids)}"
)

# As slow as its input says: `n` turns of a loop, between which it can be cancelled.
LOOP = model("""
    g (float[N] x, int64 n) => (float[N] y) <bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[N] a) => (bool d, float[N] e)
            <float[1] one = {1}> {d = Identity(c) e = Add(a, one)}>
    }""")


def turns(n):
    return {"x": X, "n": np.array(n, np.int64)}


# WebGPU queues a whole run at once, after which nothing stops it, and here it is slow software.
ON_WEBGPU = os.environ.get("SAFEORT_TEST_DEVICE") == "webgpu"


def matmuls(count):
    """A chain of products, for OpenVINO, which doesn't stop inside a loop."""
    step = "t{1} = MatMul(t{0}, x)"
    if ON_WEBGPU:  # an operator that only the CPU has makes the run wait for each product
        step = "p{0} = MatMul(t{0}, x) t{1} = ai.onnx.ml.Binarizer(p{0})"
    steps = " ".join(step.format(i, i + 1) for i in range(count))
    return model(
        f"g (float[N, N] x) => (float[N, N] y) {{t0 = Relu(x) {steps} y = Relu(t{count})}}"
    )


def shaders(count):
    """A chain of different operators, for each of which a GPU must compile a shader."""
    names = [
        "Sin",
        "Cos",
        "Tanh",
        "Exp",
        "Sqrt",
        "Neg",
        "Abs",
        "Log",
        "Erf",
        "Atan",
        "Sinh",
        "Ceil",
    ]
    steps = " ".join(f"t{i + 1} = {name}(t{i})" for i, name in enumerate(names[:count]))
    return model(
        f"g (float[N] x) => (float[N] y) {{t0 = Identity(x) {steps} y = Identity(t{count})}}"
    )


SLOW = matmuls(300)
QUICK_FEED = {"x": np.eye(2, dtype=np.float32)}
MEDIUM_FEED = {"x": np.eye(128 if ON_WEBGPU else 400, dtype=np.float32)}  # about half a second
SLOW_FEED = {"x": np.eye(400 if ON_WEBGPU else 1200, dtype=np.float32)}  # about ten
ENDLESS_SIZE = 700 if ON_WEBGPU else 3000

DIVIDE = model("g (int32[N] a, int32[N] b) => (int32[N] y) {y = Div(a, b)}")
FATAL_DIVISION = {"a": np.array([-(2**31)], np.int32), "b": np.array([-1], np.int32)}
FINE_DIVISION = {"a": np.array([6], np.int32), "b": np.array([3], np.int32)}


def weighted(k, size=1024):
    """y = x + k, by way of `size` weights."""
    from onnx import numpy_helper

    result = proto("g (float[N] x, int64[1] i) => (float[N] y) {k = Gather(w, i) y = Add(x, k)}")
    result.graph.initializer.append(numpy_helper.from_array(np.full(size, k, np.float32), "w"))
    return result


WEIGHTED_FEED = {"x": X, "i": np.array([1000], np.int64)}


def save_external(path, k, size=1024):
    """Returns the path of the weights."""
    import onnx

    weights = path.with_name(path.name + ".data")
    weights.unlink(missing_ok=True)
    result = weighted(k, size)
    tensor = result.graph.initializer[0]
    weights.write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, weights.name, 0, len(tensor.raw_data))
    tensor.ClearField("raw_data")
    path.write_bytes(result.SerializeToString())
    return weights


def save_ir(path, k, size=1024):
    """Returns the path of the weights."""
    import openvino

    read = openvino.Core().read_model(weighted(k, size).SerializeToString())
    openvino.save_model(read, path, compress_to_fp16=False)
    return path.with_suffix(".bin")


def save_stateful(path):
    """An IR whose output is the sum of all its inputs so far."""
    import openvino
    from openvino import opset13 as ops

    x = ops.parameter([4], np.float32, name="x")
    info = openvino.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = x.partial_shape, x.element_type, "sum"
    variable = openvino.op.util.Variable(info)
    total = ops.add(ops.read_value(ops.constant(np.zeros(4, np.float32)), variable), x)
    stateful = openvino.Model([ops.result(total)], [ops.assign(total, variable)], [x])
    openvino.save_model(stateful, path)
    return path
