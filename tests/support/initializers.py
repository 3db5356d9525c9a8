"""Functions for a pool's workers to import."""

import os
import sys
import time


def leave_a_note():
    import safeort

    with open(os.environ["NOTES"], "a") as file:
        print(os.getpid(), safeort.InferenceSession.__name__, file=file)


def complain():
    os.write(2, b"\x1b[0;93m[W:onnxruntime:, x.cc:1] mind the gap\x1b[m\n")
    print("plain words")


def fail():
    raise ValueError("no such luck")


def register_python_operator():
    from onnxruntime_extensions import PyCustomOpDef, onnx_op

    @onnx_op(op_type="Twice", inputs=[PyCustomOpDef.dt_float], outputs=[PyCustomOpDef.dt_float])
    def twice(x):
        return 2 * x

    sys.modules[__name__].twice = twice


def fail_while_the_file_exists():
    if os.path.exists(os.environ["OBSTACLE"]):
        raise OSError("not now")


def hang_while_the_file_exists():
    while os.path.exists(os.environ["OBSTACLE"]):
        time.sleep(0.01)
