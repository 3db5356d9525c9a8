"""Random programs about where values live, and about what a repeated call may take for granted.

Each program takes a `random.Random` and one of `support.sides`, and yields a description and a
result for each step. No draw depends on the side or on a result, so both play the same program.
"""

import pathlib

import numpy as np
import onnxruntime

from support.models import add, model
from support.sides import or_refused

# safeort moves values in different ways on each side of these sizes.
_THRESHOLDS = [16 << 10, 64 << 10, 256 << 10, 1 << 20]
_STEPS = 8


def _size(pick):
    """A number of float32 elements: tiny, or at or near a threshold."""
    near = pick.choice(_THRESHOLDS) // 4 + pick.choice([-64, -1, 0, 1, 64, 2000])
    return 8 if pick.random() < 0.1 else near


def _numbers(pick, shape):
    """Small whole numbers, on which every device's arithmetic is exact."""
    return np.random.default_rng(pick.getrandbits(32)).integers(1, 9, shape).astype(np.float32)


def _fault(pick, kinds, chance=0.4):
    """One fault and the step that it comes before, or None for both."""
    return (pick.choice(kinds), pick.randrange(_STEPS)) if pick.random() < chance else (None, None)


def _devices(fault):
    return ["cuda", "cpu"] if fault == "fall back" else "cpu"


_GRAPHS = {
    "plain": "g (float[N] x) => (float[N] y) {y = Neg(x)}",
    "default": "g (float[N] x, float[1] k) => (float[N] y) <float[1] k = {1}> {y = Add(x, k)}",
    "shaped by data": "g (float[N] x) => (float[M] y) {c = Cast<to=9>(x) y = Compress(x, c)}",
    "seeded": """g (float[N] x) => (float[M] y) {
        r = RandomUniformLike<seed=7.0>(x) c = Cast<to=9>(x) y = Compress(r, c)}""",
}


def _source(graph, form):
    content = model(graph)
    if form == "bytes":
        return content
    if form == "ort":
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = "m.ort", 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        return "m.ort"
    pathlib.Path("m.onnx").write_bytes(content)
    return "m.onnx"


def runs(pick, side):
    """Calls that repeat or grow steadily, as if to invite a guess, and then break the pattern."""
    kind, form = pick.choice(sorted(_GRAPHS)), pick.choice(["bytes", "onnx", "ort"])
    size, growth, copy_model = _size(pick), pick.choice([0, 0, 32]), pick.random() < 0.5
    # A seeded model starts its sequence again when it is reloaded, so it is spared the faults.
    fault, when = _fault(pick, ["crash", "fall back"], 0 if kind == "seeded" else 0.4)
    session = side.load(_source(_GRAPHS[kind], form), copy_model=copy_model, device=_devices(fault))
    for step in range(_STEPS):
        feed = {"x": _numbers(pick, size + step * growth)}
        feed["x"][: pick.choice([0, 0, 5, size // 2])] = 0
        if kind == "default" and pick.random() < 0.7:
            feed["k"] = _numbers(pick, 1)
        if step == when:
            side.disturb(fault, session, lambda feed=feed: session.run(None, feed))
        what = f"{kind} model from {form}, {copy_model=}, {size=}, {list(feed)}, {fault=} at {when}"
        for _ in range(1 if growth else pick.choice([1, 1, 4])):
            yield what, session.run(None, feed)


# Both inputs are read in full before `y` is written, so any overlap has one right result. Then a
# loop of `n` turns keeps the run going.
_UPDATE = model("""
    g (float[N] a, float[N] b, int64[1] n) => (float[N] y, float z) {
        t = Add(a, b)  y = Neg(t)  s = ReduceMax<keepdims=0>(y)
        z = Loop(n, , s) <body = l (int64 i, bool c, float u) => (bool d, float v)
            {d = Identity(c)  v = Abs(u)}>
    }""")
_TURNS = {False: np.array([1], np.int64), True: np.array([200_000], np.int64)}


class _Block:
    """Memory with room for two tensors, so that those bound in it may overlap wholly or partly."""

    def __init__(self, pick, side, session, size):
        self.side, self.size = side, size
        self.kind = pick.choice(["ordinary", "empty()"])
        ordinary = self.kind == "ordinary"
        self.array = np.empty(2 * size, np.float32) if ordinary else side.empty(session, 2 * size)
        self.fill(pick)

    def fill(self, pick):
        self.array[:] = _numbers(pick, 2 * self.size)

    def read(self):
        return self.array.copy()

    def draw(self, pick):
        """An array, an OrtValue and an address of one tensor, and a description of it."""
        start = pick.choice([0, 0, 0, 1, self.size // 2, self.size])
        array = self.array[start : start + self.size]
        value = self.side.OrtValue.ortvalue_from_numpy(array)
        return array, value, array.ctypes.data, f"{self.kind}[{start}:]"


class _OwnedByValue:
    """Memory that only an OrtValue keeps alive. The program noted its address beforehand."""

    def __init__(self, pick, side, session, size):
        array = _numbers(pick, size)
        self.size, self.address = size, array.ctypes.data
        self.value = side.OrtValue.ortvalue_from_numpy(array)

    def fill(self, pick):
        self.value.update_inplace(_numbers(pick, self.size))

    def read(self):
        return self.value.numpy().copy()

    def draw(self, pick):
        return None, self.value, self.address, "a value's own memory"


def bindings(pick, side):
    """Inputs and an output that share memory, bound in every way, and run again and again."""
    size, (fault, when) = _size(pick), _fault(pick, ["crash", "fall back", "during", "during"], 0.6)
    session = side.load(_UPDATE, device=_devices(fault))
    kinds = pick.choice(
        [[_Block], [_Block], [_Block, _Block], [_OwnedByValue], [_Block, _OwnedByValue]]
    )
    memories = [kind(pick, side, session, size) for kind in kinds]
    binding, bound, alive = session.io_binding(), {}, []

    def bind(name):
        array, value, address, where = pick.choice(memories).draw(pick)
        how = pick.choice(["value", "address"] + ["array"] * (name != "y" and array is not None))
        if how == "array":
            binding.bind_cpu_input(name, array)
        elif how == "value":
            method = binding.bind_ortvalue_output if name == "y" else binding.bind_ortvalue_input
            method(name, value)
        else:
            method = binding.bind_output if name == "y" else binding.bind_input
            method(name, "cpu", 0, np.float32, [size], address)
        alive.append(value)  # raw doesn't keep what is bound
        bound[name] = f"{where} by {how}"

    def contents():
        return [memory.read() for memory in memories]

    def run(slowly):
        binding.bind_cpu_input("n", _TURNS[slowly])
        session.run_with_iobinding(binding)

    def run_through_a_crash():
        before = contents()
        side.crash_neighbour_during(run, lambda: not all(map(np.array_equal, before, contents())))
        return contents()

    for name in ("a", "b", "y"):
        bind(name)
    binding.bind_output("z")
    harmless = {"a": _numbers(pick, 1), "b": _numbers(pick, 1), "n": _TURNS[False]}
    for step in range(_STEPS):
        if pick.random() < 0.4:
            bind(pick.choice("aby"))
        for memory in memories:
            memory.fill(pick)
        what = f"{size=}, {bound}, {fault=} at {when}"
        if step == when and fault == "during":
            # A run that was cut short may raise, but it must not be applied twice.
            yield what, or_refused(run_through_a_crash)
            continue
        binding.bind_cpu_input("n", _TURNS[False])
        for _ in range(pick.choice([1, 1, 4])):
            session.run_with_iobinding(binding)
            yield what, [*contents(), *binding.copy_outputs_to_cpu()]
        if step == when:
            side.disturb(fault, session, lambda: session.run(None, harmless))
            session.run_with_iobinding(binding)
            yield what, contents()


def batches(pick, side):
    """OpenVINO tensors that are bound once as the rows of a batch, and refilled between runs."""
    import openvino
    from openvino import opset13 as ops

    count, size, (fault, when) = pick.choice([2, 3]), _size(pick), _fault(pick, ["crash"])
    x = ops.parameter([count, size], np.float32, name="x")
    x.set_layout(openvino.Layout("NC"))
    compiled = side.compile(openvino.Model([ops.negative(x)], [x]))
    request, harmless = compiled.create_infer_request(), _numbers(pick, (count, size))
    for step in range(_STEPS):
        if step == 0 or pick.random() < 0.25:
            shared, by_name = pick.random() < 0.5, pick.random() < 0.5
            arrays = [_numbers(pick, (1, size)) for _ in range(count)]
            rows = [openvino.Tensor(array, shared_memory=shared) for array in arrays]
            request.set_tensors("x", rows) if by_name else request.set_input_tensors(rows)
        if step == when:
            side.disturb(fault, compiled, lambda: compiled(harmless))
        for row in pick.sample(rows, pick.randint(0, count)):
            row.data[:] = _numbers(pick, (1, size))
        if pick.random() < 0.5:
            request.infer()
        else:
            request.start_async()
            request.wait()
        what = f"{count} rows, {size=}, {shared=}, {by_name=}, {fault=} at {when}"
        yield what, request.get_output_tensor().data.copy()


_USES = ["run", "run_with_ort_values", "input", "input address", "output", "output address"]


def _use(side, session, how, value, x):
    """Give a value on the GPU to a session. An output is computed from the array `x`."""
    if how == "run":
        return session.run(None, {"x": value})[0]
    if how == "run_with_ort_values":
        return session.run_with_ort_values(None, {"x": value})[0].numpy().copy()
    binding = session.io_binding()
    if how == "input":
        binding.bind_ortvalue_input("x", value)
    elif how == "input address":
        binding.bind_input("x", side.gpu, 0, np.float32, x.shape, value.data_ptr())
    elif how == "output":
        binding.bind_ortvalue_output("y", value)
    else:
        binding.bind_output("y", side.gpu, 0, np.float32, x.shape, value.data_ptr())
    if how.startswith("input"):
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]
    binding.bind_cpu_input("x", x)
    session.run_with_iobinding(binding)
    return value.numpy().copy()


def device_values(pick, side):
    """Values on the GPU, given to sessions that can and can't reach them, around a fault."""
    size, (fault, when) = _size(pick), _fault(pick, ["crash", "fall back", "driver", "driver"], 0.8)
    home = side.load(add(1), device=pick.choice(["webgpu", ["webgpu", "cpu"]]))

    def make(computed):
        x = _numbers(pick, size)
        if not computed:
            return side.OrtValue.ortvalue_from_numpy(x, side.gpu)
        binding = home.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", side.gpu)
        home.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    # Outputs have values of their own, so that a refused write can't change a later step's input.
    inputs, outputs, x = [make(False), make(True)], [make(False), make(True)], _numbers(pick, size)
    for value in inputs:
        yield (
            "a value in its own session, which may not refuse it",
            _use(side, home, "input", value, x),
        )
    sessions = {"its own session": home}
    for k, device in enumerate(["cpu", "openvino:CPU", "webgpu"], 2):
        elsewhere = pick.choice([{}, {}, {}, {"isolated": False}, {"isolated": True}])
        sessions[f"{device} {elsewhere}"] = side.load(add(k), device=device, **elsewhere)
    for step in range(_STEPS):
        if step == when:
            side.disturb(fault, home, lambda: home.run(None, {"x": x}))
        for name, session in sessions.items():
            how, computed = pick.choice(_USES), pick.random() < 0.5
            value = (outputs if how.startswith("output") else inputs)[computed]
            what = f"step {step}: {how} of {name}, {size=}, {computed=}, {fault=} at {when}"
            for _ in range(pick.choice([1, 1, 4])):
                yield what, or_refused(_use, side, session, how, value, _numbers(pick, size))
