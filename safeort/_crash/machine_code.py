"""Native functions that make a fixed list of calls, for use as fault handlers.

A handler can't be written in Python, not even through ctypes. That needs the GIL, which a stuck
thread may hold for ever, and the heap, which may be what has just broken. So a handler is written
as a list of calls to the system's own functions, and this module turns the list into instructions,
much as ctypes does for a callback. There are no branches, and nothing is allocated.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from safeort._system import native

_CS_OPS_STATUS, _CS_OPS_ENTITLEMENTS_BLOB = 0, 7
_HARDENED = 0x10000  # CS_RUNTIME
_ENTITLEMENTS = (  # either lets a hardened application run code that is not signed
    "com.apple.security.cs.allow-unsigned-executable-memory",
    "com.apple.security.cs.disable-executable-page-protection",
)


class Argument(NamedTuple):
    """One of the first three that the routine was called with."""

    position: int


class Read(NamedTuple):
    """The word at `address + offset`."""

    address: Value
    offset: int = 0


class Previous(NamedTuple):
    """One less than `value`."""

    value: Value


Value: TypeAlias = int | Argument | Read | Previous


class Call(NamedTuple):
    function: Value
    arguments: tuple[Value, ...] = ()
    result: int = 0  # the address at which to keep it, if any


class Write(NamedTuple):
    address: Value
    value: Value


class _X64:
    """Registers go by position: a call's arguments from 0, and -1 for its function and result.
    A store goes to the address in register 1."""

    def __init__(self) -> None:
        windows = sys.platform == "win32"
        # rcx, rdx, r8, r9 or rdi, rsi, rdx, rcx, r8; then rax
        self._numbers = (1, 2, 8, 9, 0) if windows else (7, 6, 2, 1, 8, 0)
        self._saved = 32 if windows else 0  # Windows' callees own the 32 bytes below the arguments
        self.enter = b"\xf3\x0f\x1e\xfa\x48\x83\xec" + bytes([self._saved + 24])  # endbr64; sub rsp
        self.enter += b"".join(self._move(0x89, n, 4, self._saved + 8 * n) for n in range(3))
        self.leave = b"\x48\x83\xc4" + bytes([self._saved + 24])  # add rsp
        self.call, self.jump, self.back = b"\xff\xd0", b"\xff\xe0", b"\xc3"  # call, jmp rax; ret
        self.store = self._move(0x89, 0, self._numbers[1], 0)
        self.store_result = self._move(0x89, -1, self._numbers[1], 0)

    def _move(self, opcode: int, register: int, base: int, offset: int) -> bytes:
        """mov between a register and [base + offset], where `base` is a register's own number."""
        number = self._numbers[register]
        prefix = 0x48 | number >> 3 << 2 | base >> 3
        operands = 0x84 | (number & 7) << 3, 0x20 | base & 7
        return struct.pack("<4Bi", prefix, opcode, *operands, offset)

    def constant(self, register: int, value: int) -> bytes:
        number = self._numbers[register]
        return struct.pack("<BBQ", 0x48 | number >> 3, 0xB8 | number & 7, value)  # movabs

    def argument(self, register: int, position: int) -> bytes:
        return self._move(0x8B, register, 4, self._saved + 8 * position)

    def read(self, register: int, offset: int) -> bytes:
        return self._move(0x8B, register, self._numbers[register], offset)

    def decrement(self, register: int) -> bytes:
        return self._move(0x8D, register, self._numbers[register], -1)  # lea


def _words(*instructions: int) -> bytes:
    return struct.pack(f"<{len(instructions)}I", *instructions)


class _Arm64:
    """Register -1 is x16, which holds the function to call."""

    # stp x29, x30, [sp, -48]!; mov x29, sp; stp x0, x1, [sp, 16]; str x2, [sp, 32]
    enter = _words(0xA9BD7BFD, 0x910003FD, 0xA90107E0, 0xF90013E2)
    leave = _words(0xA8C37BFD)  # ldp x29, x30, [sp], 48
    call, jump, back = _words(0xD63F0200), _words(0xD61F0200), _words(0xD65F03C0)  # blr; br; ret
    store = store_result = _words(0xF9000020)  # str x0, [x1]

    def constant(self, register: int, value: int) -> bytes:
        parts = [n << 21 | (value >> 16 * n & 0xFFFF) << 5 | register % 17 for n in range(4)]
        return _words(0xD2800000 | parts[0], *(0xF2800000 | p for p in parts[1:]))  # movz; movk

    def argument(self, register: int, position: int) -> bytes:
        return _words(0xF94003E0 | (2 + position) << 10 | register % 17)  # ldr from sp

    def read(self, register: int, offset: int) -> bytes:
        return _words(0xF9400000 | offset // 8 << 10 | register % 17 << 5 | register % 17)  # ldr

    def decrement(self, register: int) -> bytes:
        return _words(0xD1000400 | register % 17 << 5 | register % 17)  # sub


def architecture() -> str:
    """Either "x64" or "arm64", or empty for one that has no handlers."""
    if sys.platform == "win32":
        name = sys.version.partition("bit (")[2].partition(")")[0].lower()  # Python's, if emulated
    else:
        name = os.uname().machine if sys.maxsize > 1 << 32 else ""
    return {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}.get(name, "")


def _refuse_if_forbidden() -> None:
    """Raises OSError, whose text goes into crash reports."""
    if os.environ.get("SAFEORT_NATIVE_STACKS") == "0":
        raise OSError("SAFEORT_NATIVE_STACKS=0 has turned the fault handlers off")
    if not architecture():
        raise OSError("there are no fault handlers for this processor")
    if (csops := native.libc_function("csops")) and _kills_unsigned_code(csops):
        raise OSError(f"the application lacks the entitlement {_ENTITLEMENTS[0]}")


def _kills_unsigned_code(csops: Callable[..., int]) -> bool:
    """macOS's hardened runtime, which notarizing requires, lets memory be made executable and then
    kills the process that enters it. `csops` tells a process about its own signature."""
    flags, blob = ctypes.c_uint32(_HARDENED), ctypes.create_string_buffer(1 << 16)
    csops(os.getpid(), _CS_OPS_STATUS, ctypes.byref(flags), ctypes.c_size_t(4))
    if not flags.value & _HARDENED:
        return False
    csops(os.getpid(), _CS_OPS_ENTITLEMENTS_BLOB, blob, ctypes.c_size_t(len(blob)))
    granted = re.findall(rb"<key>([^<]*)</key>\s*<true\s*/>", blob.raw)
    return not any(name.encode() in granted for name in _ENTITLEMENTS)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Routines:
    """Routines and their data, which last as long as the process. Add them all, then `seal`."""

    _SIZE = 1 << 15

    def __init__(self) -> None:
        _refuse_if_forbidden()
        self._cpu = _X64() if architecture() == "x64" else _Arm64()
        if sys.platform == "win32":
            allocate = ctypes.WinDLL("kernel32").VirtualAlloc
            allocate.restype = ctypes.c_void_p
            self._start = int(allocate(None, self._SIZE, 0x3000, 4))  # committed, writable
        else:
            memory = mmap.mmap(-1, self._SIZE, mmap.MAP_PRIVATE)
            self._start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            native.leak(memory)
        self._code = bytearray()

    def data(self, content: bytes) -> int:
        """The address of a writable copy."""
        buffer = ctypes.create_string_buffer(content, len(content) + 32)
        native.leak(buffer)
        return ctypes.addressof(buffer)

    def add(self, *steps: Call | Write, then: Call | int = 0) -> int:
        """The address of a routine that takes `steps`, and then returns a number or hands over to
        a call. That call returns straight to the routine's caller, so it can walk the stack: no
        unwinder could get through a frame of ours."""
        cpu, address = self._cpu, self._start + len(self._code)
        code = cpu.enter
        for step in steps:
            if isinstance(step, Write):
                code += self._load(0, step.value) + self._load(1, step.address) + cpu.store
            else:
                code += self._prepare(step) + cpu.call
                code += cpu.constant(1, step.result) + cpu.store_result if step.result else b""
        if isinstance(then, Call):
            code += self._prepare(then) + cpu.leave + cpu.jump
        else:
            code += cpu.constant(0, then) + cpu.constant(-1, then) + cpu.leave + cpu.back
        self._code += code + bytes(-len(code) % 16)
        return address

    def _prepare(self, call: Call) -> bytes:
        loads = (self._load(register, value) for register, value in enumerate(call.arguments))
        return b"".join(loads) + self._load(-1, call.function)

    def _load(self, register: int, value: Value) -> bytes:
        if isinstance(value, Read):
            return self._load(register, value.address) + self._cpu.read(register, value.offset)
        if isinstance(value, Previous):
            return self._load(register, value.value) + self._cpu.decrement(register)
        if isinstance(value, Argument):
            return self._cpu.argument(register, value.position)
        return self._cpu.constant(register, value)

    def seal(self) -> None:
        """Make the routines executable, and no longer writable. OSError if policy forbids it."""
        assert len(self._code) <= self._SIZE
        ctypes.memmove(self._start, bytes(self._code), len(self._code))
        start, size = ctypes.c_void_p(self._start), ctypes.c_size_t(self._SIZE)
        if sys.platform == "win32":
            kernel32, before = ctypes.WinDLL("kernel32"), ctypes.byref(ctypes.c_ulong())
            sealed = kernel32.VirtualProtect(start, size, 0x20, before)
            kernel32.FlushInstructionCache(ctypes.c_void_p(-1), start, size)  # ARM64 needs it
        else:
            access = mmap.PROT_READ | mmap.PROT_EXEC
            sealed = native.libc_function("mprotect")(start, size, access) == 0
            if flush := native.libc_function("sys_icache_invalidate"):  # Linux does so itself
                flush(start, size)
        if not sealed:
            raise OSError("the system forbids executable memory")
