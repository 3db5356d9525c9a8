"""Where a worker was, in native code, when it crashed or hung.

The host makes a `Collector` for each worker. The worker calls `install` with that collector's
`config`, and `enter_thread` on each thread that it starts. None of them raises when the system
refuses: the evidence is then empty, and the crash is reported all the same.
"""

from __future__ import annotations

import sys

from safeort._crash.frames import Evidence

if sys.platform == "win32":
    from safeort._crash.windows_collector import Collector
    from safeort._crash.windows_handlers import enter_thread, install
else:
    from safeort._crash.posix_collector import Collector
    from safeort._crash.posix_handlers import enter_thread, install

__all__ = ["Collector", "Evidence", "enter_thread", "install"]
