"""WinML's own `LearningModelSession` on DirectML, in a worker, with the CPU to fall back on.

UNTESTED: this follows Microsoft's reference for Windows.AI.MachineLearning, and has never been run,
because Wine lacks these classes. It is for a model with one float input and one float output.

    pip install winrt-Windows.AI.MachineLearning
    python winml_session.py model.onnx
"""

import os
import sys

import numpy as np

import safeort


def evaluate(pool, path, device_kind):
    ml = pool.import_module("winrt.windows.ai.machinelearning", timeout=60)
    device = ml.LearningModelDevice(ml.LearningModelDeviceKind[device_kind])
    model = ml.LearningModel.load_from_file_path(os.path.abspath(path))
    feature = model.input_features[0].as_(ml.TensorFeatureDescriptor)
    shape = [max(size, 1) for size in feature.shape]  # a free dimension is -1
    session = ml.LearningModelSession(model, device)
    binding = ml.LearningModelBinding(session)
    binding.bind(feature.name, ml.TensorFloat.create_from_array(shape, np.ones(shape, "f").ravel()))
    result = session.evaluate_async(binding, "").get()
    output = result.outputs[model.output_features[0].name].as_(ml.TensorFloat)
    # The worker's own `list` reads every number in one call.
    numbers = pool.import_module("builtins").list(output.get_as_vector_view())
    return np.array(numbers, "f").reshape(list(output.shape))


with safeort.WorkerPool() as pool:
    try:
        print(evaluate(pool, sys.argv[1], "DIRECTX"))
    except (safeort.WorkerCrashedError, safeort.DeadlineError) as error:
        print(error, *error.native_stack, sep="\n", file=sys.stderr)
        print(evaluate(pool, sys.argv[1], "CPU"))
