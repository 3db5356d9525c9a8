"""What catches OpenVINO's error, or matches its words, does the same for safeort's."""

import numpy as np
import openvino
import pytest
from openvino import Tensor

from support.openvino_models import X4, A, B, pair


def mistakes(core):
    """Each with words that OpenVINO's message has, and so must ours."""
    compiled = core.compile_model(pair((2, 3)), "CPU")
    request = compiled.create_infer_request()
    return [
        (request.infer, [object()], "Incompatible inputs of type: <class 'object'>"),
        (compiled, [{0: None, 1: B}], "Incompatible inputs of type: <class 'NoneType'>"),
        (request.infer, [{0.0: A}], "Incompatible key type for input: 0.0"),
        (request.infer, [A], "must be called on a function with exactly one parameter"),
        (request.infer, [{"c": A}], "Port for tensor name c was not found"),
        (request.infer, [[np.ones((3, 3), "f"), B]], "size is not equal to the model input type"),
        (request.infer, [[Tensor(X4), B]], "Can't set the input tensor with index: 0"),
        (request.infer, [[Tensor(A > 0), B]], "Failed to set tensor for input with precision"),
        (request.infer, [{0: "text", 1: B}], ""),
        (request.infer, [{0: [[1, 2], [3]], 1: B}], "inhomogeneous"),
        (request.get_tensor, ["c"], "Port for tensor name c was not found"),
        (request.get_output_tensor, [], "exactly one"),
        (request.get_output_tensor, [-1], ""),
        (request.set_input_tensor, [7, Tensor(A)], "Input port for index 7 was not found"),
        (request.set_input_tensor, [A], ""),
        (request.set_tensors, [3], ""),
        (request.set_output_tensors, [[3]], ""),
        (compiled.output, ["c"], "Output for tensor name 'c' is not found"),
        (compiled.export_model, [3], "`model_stream` must be an io.BytesIO object"),
        (core.compile_model, [3, "CPU"], "Path: '3' does not exist. Please provide valid"),
        (core.compile_model, [pair(), "TPU"], 'Device with "TPU" name is not registered'),
        (core.compile_model, [pair(), "CPU", {"A": 1}], "Unsupported property A"),
        (core.set_property, [], ""),
        (core.add_extension, [], ""),
    ]


def test_errors_have_openvinos_class_and_words(core):
    for (raw, arguments, words), (ours, *_) in zip(
        mistakes(openvino.Core()), mistakes(core), strict=True
    ):
        with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
            raw(*arguments)
        with pytest.raises(theirs.type) as caught:
            ours(*arguments)
        assert words in str(theirs.value) and words in str(caught.value)
