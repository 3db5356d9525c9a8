"""Telling what a model file really is, and which other files it needs.

Only the runtime can say that a file won't load. What looks wrong here is kept as a `problem`, to
explain its failure if it does fail.
"""

import re
from typing import Literal, NamedTuple

from safeort._model.files.onnx_file import CutOffError, Data, MalformedError, OnnxFile

Format = Literal["onnx", "ort", "ir", "unknown"]

HEAD = 1024  # how much of a file `impostor` wants to see

_UNPACK = "Unpack it and pass the model inside."
_EXPORT = "Export it to ONNX first."
_TORCH = "is a PyTorch checkpoint. Export it with torch.onnx.export first."
_ANY_FILE = (
    (
        rb"version https://git-lfs\.",
        "is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*(<!--.*?-->\s*)?<(!doctype html|html|head|body)\b",
        "is a web page (HTML). Download it again from the direct link to the file.",
    ),
    (
        rb"(<\?xml[^>]*>)?\s*<Error><Code>",
        "is a server's error page. Download it again from the direct link to the file.",
    ),
)
# Weights are arbitrary bytes, so short signatures count for model files only.
_MODEL_FILE = (
    (rb"PK\x03\x04.*data\.pkl", _TORCH),
    (rb"\x80[\x02-\x05]", "is a pickle, such as a PyTorch checkpoint. " + _EXPORT),
    (rb"PK(\x03\x04|\x05\x06)", "is a zip archive. " + _UNPACK),
    (rb"\x1f\x8b", "is a gzip archive. " + _UNPACK),
    (rb"BZh\d|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!", "is a compressed archive. " + _UNPACK),
    (rb".{257}ustar(\x0000|  \x00)", "is a tar archive. " + _UNPACK),
    (rb".{4}\x00{4}\{\"", "is a safetensors checkpoint. " + _EXPORT),
    (rb"\x89HDF", "is a Keras or HDF5 file. " + _EXPORT),
    (rb"GGUF", "is a GGUF model. " + _EXPORT),
    (rb".{4}TFL3", "is a TensorFlow Lite model. " + _EXPORT),
    (rb"\s*\{\s*\"", "is JSON, perhaps a configuration or a server's reply. Pass the model file."),
)
_AGAIN = "Download or copy it again, and let that finish."
_NEITHER = "is neither an ONNX model nor OpenVINO IR. Pass a .onnx, .ort or .xml file."
_CHUNK = 1 << 20


class Problem(NamedTuple):
    text: str  # completes a sentence that begins with the file's name
    raw: tuple[str, ...] = ("InvalidProtobuf",)  # onnxruntime's classes for it


class Contents(NamedTuple):
    format: Format
    needs: dict[str, int] = {}  # noqa: RUF012 - other files, each with its least size; an IR's is ""
    nested: bool = False  # the runtime must find these files on disk
    contexts: frozenset[str] = frozenset()
    problem: Problem | None = None
    understood: bool = True  # or else there is no telling which files it needs


def impostor(head: bytes, *, model: bool) -> str | None:
    """What a model or weights file that begins with `head` is instead, if that is plain to see."""
    for pattern, verdict in _ANY_FILE + (_MODEL_FILE if model else ()):
        if re.match(pattern, head, re.DOTALL):
            return verdict
    return None


def examine(data: Data) -> Contents:
    head = bytes(data[:HEAD])
    if not head:
        return unknown(Problem("is empty. " + _AGAIN, ("InvalidArgument", "Fail")))
    flatbuffer = head[4:8] == b"ORTM"
    model = OnnxFile(data)
    try:
        model.check()
    except MalformedError as error:
        if flatbuffer:
            return Contents("ort")
        if verdict := impostor(head, model=True):
            return unknown(Problem(verdict))
        if re.match(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff\0)?[\s\0]*<", head):
            return _examine_xml(data)
        if head[0] != 0x08:  # every exporter writes the IR version first
            return unknown(Problem(_NEITHER))
        state = "cut off (truncated)" if isinstance(error, CutOffError) else "damaged"
        return unknown(Problem(f"is {state}: {error}. {_AGAIN}"))
    problem = None
    if not model.has_opset:
        text = "names no operator set, so it is cut off (truncated) or was exported wrongly."
        problem = Problem(text)
    # Given bytes, onnxruntime would take a producer called "ORTM..." for the mark of its format.
    nested = model.nested or flatbuffer
    return Contents("onnx", model.needs, nested, frozenset(model.contexts), problem)


def unknown(problem: Problem) -> Contents:
    return Contents("unknown", problem=problem, understood=False)


def _examine_xml(data: Data) -> Contents:
    from xml.parsers import expat

    root, end = None, 0

    def element(name: str, attributes: dict[str, str]) -> None:
        nonlocal root, end
        root = root or name
        numbers = [attributes.get(key, "").strip() for key in ("offset", "size")]
        if name == "data" and all(n.isdecimal() and len(n) < 20 for n in numbers):
            end = max(end, sum(map(int, numbers)))

    # OpenVINO doesn't check the encoding, and in this one any byte is a letter.
    parser = expat.ParserCreate("ISO-8859-1")
    parser.StartElementHandler = element
    problem, state = None, "damaged"
    try:
        for start in range(0, len(data), _CHUNK):
            parser.Parse(bytes(data[start : start + _CHUNK]), False)
            if root not in (None, "net"):
                return unknown(Problem(_NEITHER))
        state = "cut off (truncated)"
        parser.Parse(b"", True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        if root != "net" and b"<net" not in bytes(data[:_CHUNK]):
            return unknown(Problem(_NEITHER))
        problem = Problem(f"is {state}: its XML has an error ({error}). {_AGAIN}")
    return Contents("ir", {"": end}, problem=problem)
