"""When a process began, which tells it from a later one that was given the same pid."""

from __future__ import annotations

import ctypes
import sys


def of(pid: int) -> str:
    """A stamp to compare with another. It is empty if the process has ended, or can't be seen."""
    try:
        return _stamp(pid)
    except (OSError, ValueError, LookupError, AttributeError, ctypes.ArgumentError):
        return ""


if sys.platform == "win32":

    def _stamp(pid: int) -> str:
        import _winapi

        query = 0x1000  # PROCESS_QUERY_LIMITED_INFORMATION
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE | query, False, pid)
        try:
            times = [ctypes.c_uint64() for _ in range(4)]
            read = ctypes.WinDLL("kernel32").GetProcessTimes
            known = read(ctypes.c_void_p(handle), *map(ctypes.byref, times))
            running = _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
            return str(times[0].value) if known and running else ""
        finally:
            _winapi.CloseHandle(handle)

elif sys.platform == "darwin":

    def _stamp(pid: int) -> str:
        info = ctypes.create_string_buffer(136)  # a proc_bsdinfo, which ends with the time
        size = ctypes.CDLL(None).proc_pidinfo(pid, 3, ctypes.c_uint64(0), info, len(info))
        return info.raw[-16:].hex() if size == len(info) else ""

else:

    def _stamp(pid: int) -> str:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *fields = file.read().rpartition(b")")[2].decode().split()
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return "" if state in "ZX" else f"{file.read().decode().strip()} {fields[18]}"
