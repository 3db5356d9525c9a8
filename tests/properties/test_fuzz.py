"""Our own parsers give a value or their own error, whatever they are fed."""

import contextlib
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import safeort
from safeort._devices import known_answer, names, verdicts
from safeort._model.files import snapshot
from safeort._model.files.onnx_file import MalformedError, OnnxFile
from safeort._workers.protocol import codec, page, replies

from support.models import LOOP, X

fuzz = settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=5000,
    suppress_health_check=list(HealthCheck),
)
pytestmark = pytest.mark.timeout(60)

WORDS = "small large plain text packed list map done failed <f4 |u1 InferenceError Fail".split()  # noqa: SIM905
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)


@contextlib.contextmanager
def capped(*allowed):
    tracemalloc.start()
    try:
        with contextlib.suppress(*allowed):
            yield
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@st.composite
def damaged(draw, *samples):
    data = bytearray(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


@st.composite
def altered(draw, value):
    """`value` with one part of it replaced."""
    if isinstance(value, list | dict) and value and draw(st.integers(0, 9)):
        key = draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
        value = value.copy()
        value[key] = draw(altered(value[key]))
        return value
    return draw(JSON)


PAGE = memoryview(bytearray(page.SIZE))


def reply(values):
    writer = replies.Writer(PAGE, None)
    return writer.finish(list(map(writer.tree, values)))


def framed(content):
    return codec.PREFIX.pack(7, len(content)) + content


VALUES = reply([X, [X, X], np.array(["é"], object), [{1: 2.0}], None, b"bytes"])
ERROR = replies.failure(safeort.InferenceError("why"))
LOADED = [
    [[["x", "tensor(float)", ["N"]]], [], [], {"graph_name": "g"}],
    ["cpu", {"P": {}}, False, True],
    {},
]


def parse_reply(message):
    def read(size):
        if not unread:
            raise safeort.WorkerCrashedError
        return unread.pop()

    unread = [message]
    done = replies.parse(codec.read_frame(read, 7)[1])
    return replies.Reader(PAGE, [], None).read(done.values, None)


@fuzz
@given(damaged(framed(VALUES), framed(ERROR)) | st.binary())
def test_a_damaged_reply(message):
    with capped(codec.GarbageError, safeort.SafeOrtError):
        assert type(parse_reply(message)) is list


@fuzz
@given(st.data(), st.sampled_from([VALUES, ERROR]))
def test_a_reply_that_lies(data, message):
    forged = json.dumps(data.draw(altered(json.loads(message)))).encode()
    with capped(codec.GarbageError, safeort.SafeOrtError):
        assert type(parse_reply(framed(forged))) is list


@fuzz
@given(altered(LOADED))
def test_a_lying_signature(results):
    with capped(codec.GarbageError):
        signature, *_ = replies.read_loaded([json.dumps(results)])
        assert isinstance(safeort.ModelMetadata(**signature.metadata).custom_metadata_map, dict)


RECORD = {"version": 1, "time": 1e9, **verdicts.Verdict("usable")._asdict()}


@fuzz
@given(damaged(json.dumps(RECORD).encode(), b"[" * 5000) | altered(RECORD).map(json.dumps))
def test_the_verdict_cache(content):
    with capped():
        assert isinstance(verdicts.parse(content), verdicts.Verdict | None)


@fuzz
@given(st.text() | damaged(*(n.encode() for n in names.KNOWN)).map(lambda b: b.decode("latin-1")))
def test_device_names(name):
    with capped(ValueError):
        parsed = names.parse(name)
        assert names.parse(parsed.swapcase()) == parsed and names.targets(parsed, {})


IR = b'<?xml version="1.0"?><net name="n"><data offset="0" size="12"/></net>'


@fuzz
@given(damaged(LOOP, known_answer.model(), IR) | st.binary())
def test_model_files(data):
    with capped(safeort.ModelLoadError, MalformedError):
        if snapshot.capture(data).format == "onnx":
            assert isinstance(OnnxFile(data).signature().metadata["graph_name"], str)
