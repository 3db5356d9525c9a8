"""Small valid models that a real device computes wrongly, with no fault injected and no error.

Each case is the device, the model and a feed.
"""

import numpy as np
from onnx import numpy_helper

from support.models import proto


def _model(graph, **weights):
    result = proto(graph)
    result.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return result.SerializeToString()


def noise(*shape, dtype=np.float32, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


_outlier = noise(8, 64, dtype=np.float16)
_outlier[2, 9] = 900

ON_WEBGPU = {
    "a square overflows float16, so one row is zero": (
        _model("""g (float16[8, 64] x) => (float16[8, 64] y) <int64[1] last = {-1}> {
            p = Mul(x, x) m = ReduceMean(p, last) s = Sqrt(m) y = Div(x, s)}"""),
        {"x": _outlier},
    ),
    "a length is infinite in float16": (
        _model(
            "g (float16[2, 512] x) => (float16[2, 1] y) <int64[1] a = {1}> {y = ReduceL2(x, a)}"
        ),
        {"x": 30 * noise(2, 512, dtype=np.float16)},
    ),
    "a norm is far from zero": (
        _model(
            "g (float[4, 256] x) => (float[4, 256] y) {y = LayerNormalization(x, scale)}",
            scale=np.ones(256, np.float32),
        ),
        {"x": noise(4, 256) + 3000},
    ),
}
ON_OPENVINO = {
    "a product overflows 32 bits": (
        _model("""g (int64[N] x) => (int64[N] y) <int64[1] a = {1000003}, int64[1] p = {50021}> {
            m = Mul(x, a) y = Mod(m, p)}"""),
        {"x": np.array([17, 29000, 4111])},
    ),
    "antialiasing is ignored": (
        _model("""g (float[1, 1, 24, 24] x) => (float[1, 1, 6, 6] y)
            <int64[4] size = {1, 1, 6, 6}> {
            y = Resize <mode = "linear", antialias = 1> (x, , , size)}"""),
        {"x": noise(1, 1, 24, 24)},
    ),
}

# Here it is onnxruntime's optimiser that is wrong: it rewrites (1 / x) * z as z / x.
BAD_FOR_THE_OPTIMISER = (
    _model("""g (int32[N] x, int32[N] z) => (int32[N] y) <int32 one = {1}> {
        q = Div(one, x) y = Mul(q, z)}"""),
    {"x": np.array([2, 3, 1], np.int32), "z": np.array([10, 9, 4], np.int32)},
)
