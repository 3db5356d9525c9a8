"""What lies behind an error, as far as whoever raised it can tell. `_engine.policy` acts on it."""

from typing import Literal

DeviceFault = Literal[
    "failed",  # a run failed on an accelerator, and either the device or the input may be why
    "lost",  # the driver says that the device has gone
    "memory",  # the driver says that the device is full
]

WorkerFault = Literal[
    "absent",  # no worker has the model just now, so nothing was done
    "bystander",  # the worker ended because of some other call
    "suspect",  # the worker died with several calls in it
    "crash",
    "killed",  # from outside
    "rehearsed",  # by safeort.testing
    "late",  # the worker was ended as soon as a run was late
    "hang",  # it was ended after it had been given ample time
    "wedged",  # likewise, and no run had succeeded since the last one was ended
]

# "wrong" says that `verify` has refused a result.
Fault = DeviceFault | WorkerFault | Literal["wrong"]


def backoff(failures: int) -> float:
    """How long to pause before the next try, after so many failures with no good run between."""
    return 0.0 if failures <= 3 else min(5.0, 0.05 * 2.0 ** min(failures - 3, 10))
