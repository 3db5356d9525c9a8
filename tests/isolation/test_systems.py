"""Systems that we lack. Their calls are replaced by ones that behave as their source does."""

import contextlib
import ctypes
import errno
import json
import os
import plistlib
import select
import sys
from pathlib import Path

import pytest

import safeort
from safeort._crash import machine_code
from safeort._system import native
from safeort._workers.protocol import spinning
from safeort.testing import crash_next_run

from support import SEGFAULT, WINDOWS, Background, kill, linux_only, script, until
from support.models import FEED, add

if WINDOWS:
    from safeort._system import windows
else:
    from safeort._system import posix

windows_only = pytest.mark.skipif(not WINDOWS, reason="needs Windows")


@pytest.fixture
def libc(monkeypatch):
    """Functions to add to the C library."""
    added, real = {}, native.libc_function
    monkeypatch.setattr(native, "libc_function", lambda name: added.get(name) or real(name))
    return added


@pytest.fixture
def darwin_sockets(monkeypatch):
    def setsockopt(self, level, option, value):
        poller = select.poll()
        poller.register(self.fileno(), select.POLLHUP)
        if poller.poll(0):
            raise OSError(errno.EINVAL, "Invalid argument")
        if option != posix._SO_NOSIGPIPE:
            super(posix._Socket, self).setsockopt(level, option, value)

    monkeypatch.setattr(posix, "_MAC", True)
    monkeypatch.setattr(posix, "_task_info", lambda pid: [0] * 12)
    monkeypatch.setattr(posix, "_seconds_per_tick", lambda: 1e-9)
    monkeypatch.setattr(posix._Socket, "setsockopt", setsockopt)


def descriptors_of(inode):
    found = 0
    for path in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            found += os.readlink(path) == f"socket:[{inode}]"
    return found


@linux_only
@pytest.mark.parametrize("ending", ["answer", "close"])
def test_macos_never_sees_a_socket_that_only_a_message_refers_to(darwin_sockets, ending):
    control, lane = posix.Channel(), posix.Channel(object())
    worker, inode = posix.WorkerEnd(control.token), os.fstat(lane.token.fileno()).st_ino
    control.send(b"!", [lane.token])
    lane.token.close()
    assert lane.receive(1, 0.001) is None and descriptors_of(inode) == 1
    worker.read(1)
    with open(worker.take_file(0), "wb") as theirs:
        theirs.write(b"?")
    assert lane.receive(1, 1) == b"?" if ending == "answer" else not lane.close()
    assert descriptors_of(inode) == 0


@linux_only
def test_macos_refusing_a_timeout_means_that_the_worker_has_gone(darwin_sockets):
    channel = posix.Channel()
    posix.WorkerEnd(channel.token).write(b"last words")
    channel.token.close()
    assert channel.receive(99, 1) == b"last words"
    with pytest.raises(EOFError):
        channel.receive(99, 2)


@linux_only
def test_a_death_is_seen_while_the_host_still_holds_the_workers_socket(darwin_sockets, make):
    with safeort.WorkerPool() as pool:
        session = make(add(1), isolated=pool)
        (worker,) = pool._safeort_live().pool.workers
        os.kill(worker.pid, 19)  # SIGSTOP, so that the second run's new lane never answers
        runs = [Background(session.run, None, FEED) for _ in range(2)]
        until(lambda: len(worker.lanes) == 2)
        kill(worker.pid)
        assert [run.result()[0][0] for run in runs] == [1, 1]


@linux_only
def test_cpu_time_on_apple_silicon(libc, monkeypatch):
    def proc_pidinfo(pid, flavor, argument, info, size):
        info[2], info[3] = 48_000_000, 24_000_000  # its clock ticks at 24 MHz

    def mach_timebase_info(ratio):
        ratio[:] = 125, 3

    libc.update(proc_pidinfo=proc_pidinfo, mach_timebase_info=mach_timebase_info)
    monkeypatch.setattr(posix, "_MAC", True)
    assert posix.cpu_seconds(1) == pytest.approx(3)


@pytest.mark.parametrize(
    ("flags", "entitlements", "allowed"),
    [
        (0x22020201, None, True),  # signed by the linker, as most builds of Python are
        (0x22011311, None, False),
        (0x22011311, {"allow-jit": True, "allow-unsigned-executable-memory": False}, False),
        (0x22011311, {"allow-jit": False, "allow-unsigned-executable-memory": True}, True),
        (0x22011311, {"disable-executable-page-protection": True}, True),
        (None, None, False),
    ],
)
def test_no_handler_is_made_where_macos_would_kill_for_it(libc, flags, entitlements, allowed):
    def csops(pid, operation, buffer, size):
        if flags is None:
            return -1
        if operation == 0:
            ctypes.memmove(buffer, flags.to_bytes(4, sys.byteorder), 4)
        elif operation == 7 and entitlements:
            xml = plistlib.dumps({f"com.apple.security.cs.{k}": v for k, v in entitlements.items()})
            blob = b"\xfa\xde\x71\x71" + (len(xml) + 8).to_bytes(4) + xml
            ctypes.memmove(buffer, blob, len(blob))
        return 0

    libc["csops"] = csops
    with contextlib.nullcontext() if allowed else pytest.raises(OSError, match="entitlement"):
        machine_code.Routines()


def test_handlers_can_be_turned_off_and_a_report_says_why_it_has_no_stack(make):
    with safeort.WorkerPool(variables={"SAFEORT_NATIVE_STACKS": "0"}) as pool:
        session = make(add(1), isolated=pool)
        crash_next_run(session)
        with pytest.raises(safeort.WorkerCrashedError, match="no native stack") as caught:
            session.run(None, FEED)
    report = json.loads(caught.value.to_json())
    assert (report["reason"], report["native_stack"]) == (SEGFAULT, [])
    assert "SAFEORT_NATIVE_STACKS=0" in report["why_no_stack"]


@windows_only
def test_x64_python_on_an_arm_pc_does_not_rely_on_the_order_of_writes(monkeypatch):
    def emulated(process, process_machine, native_machine):
        native_machine._obj.value = 0xAA64  # the process's stays 0, because it is not WOW64
        return 1

    assert spinning.orders_memory() == (machine_code.architecture() == "x64")
    monkeypatch.setattr(windows._kernel32, "IsWow64Process2", emulated)
    assert not spinning.orders_memory()


@windows_only
@pytest.mark.parametrize(("result", "mode"), [(0, 0x8001), (-0x7FFFBFFF, 0x8003)])
def test_error_reporting_stays_on_if_its_dialog_can_be_hidden(result, mode):
    script(
        """
        import ctypes, os
        from safeort._system import windows
        kernel32, flags = windows._kernel32, []
        kernel32.SetErrorMode(0x2)  # as a worker may inherit
        kernel32.WerSetFlags = lambda given: flags.append(given) or RESULT
        child = windows.Child()
        windows.become_worker(child.link, low_priority=False)
        assert (flags, kernel32.GetErrorMode()) == ([0x20], MODE)
        """,
        prelude=False,
        RESULT=result,
        MODE=mode,
    )
