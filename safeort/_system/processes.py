"""The operating system's half of isolation. Both modules have the same names."""

import sys

if sys.platform == "win32":
    from safeort._system import windows as _system
else:
    from safeort._system import posix as _system

Channel = _system.Channel
Child = _system.Child
WorkerEnd = _system.WorkerEnd
attach_memory = _system.attach_memory
become_worker = _system.become_worker
cpu_seconds = _system.cpu_seconds
create_memory = _system.create_memory
exit_reason = _system.exit_reason
file_token = _system.file_token
release_memory = _system.release_memory
resident_bytes = _system.resident_bytes
unshare_memory = _system.unshare_memory
KILLED = _system.KILLED
