"""The vendors' libraries that a provider needs, and where this process gets them from.

They seldom lie on the system's search path. An application brings them in with `import torch`,
`onnxruntime.preload_dlls()` or `os.add_dll_directory()`, and a child process inherits none of that.
"""

from __future__ import annotations

import contextlib
import ctypes
import glob
import importlib.util
import os
import re
import sys
from collections.abc import Iterable

# Not the drivers themselves, which every process finds by itself.
_VENDORS = re.compile(
    r"(lib)?(cudart|cublas|cudnn|cufft|curand|cusparse|nvrtc|nvjitlink|nvinfer|nvonnxparser"
    r"|tensorrt|amdhip|hipblas|rocblas|miopen|migraphx)[^/\\]*\.(dll|so(\.[0-9]+)*)",
    re.IGNORECASE,
)
_CUDA = re.compile(
    r"(lib)?(cudart|cublas|cublasLt|cudnn|cufft|curand|nvrtc|nvJitLink)(64_[0-9_]+\.dll|\.so\.[0-9]+)"
)
# On Windows these load their own parts by bare name, which searches PATH but not their own folder,
# nor any from `os.add_dll_directory`. cuDNN aborts the process if it finds none.
_IN_PARTS = re.compile(r"(cudnn|nvrtc)64_[0-9_]+\.dll", re.IGNORECASE)
_CUDNN = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9"

_kept: dict[str, object] = {}  # the libraries and folders that were added here


def loaded() -> tuple[str, ...]:
    return tuple(sorted({p for p in _modules() if _VENDORS.fullmatch(os.path.basename(p))}))


def load(paths: Iterable[str]) -> None:
    """Load those that can be, in whatever order their needs of each other allow."""
    waiting = [path for path in paths if path not in _kept]
    while waiting:
        for path in waiting:
            with contextlib.suppress(OSError):
                _kept[path] = ctypes.CDLL(path)
        if _kept.keys().isdisjoint(waiting):
            return
        waiting = [path for path in waiting if path not in _kept]


def in_cuda_wheels() -> list[str]:
    """What pip's `nvidia-*` wheels offer."""
    patterns = ("*/lib/*.so.*", "*/bin/*.dll", "*/bin/*/*.dll")
    files = [path for pattern in patterns for path in in_package("nvidia", pattern)]
    return sorted(path for path in files if _CUDA.fullmatch(os.path.basename(path)))


def in_package(package: str, pattern: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    folders = (spec and spec.submodule_search_locations) or ()
    return [p for f in folders for p in glob.glob(os.path.join(glob.escape(f), pattern))]


def supply(paths: list[str]) -> None:
    """Load each, unless this process has a library of that name already or would find one."""
    load(map(os.path.basename, paths))
    missing = [path for path in paths if os.path.basename(path) not in _kept]
    add_folders(map(os.path.dirname, missing))  # for what they are linked against
    load(missing)


def load_parts() -> None:
    """Load the parts of each loaded library from beside it, so that their versions match."""
    for folder, name in map(os.path.split, loaded()):
        if match := _IN_PARTS.fullmatch(name):
            load(glob.glob(os.path.join(glob.escape(folder), f"{match[1]}[_-]*64_*.dll")))


def has_cudnn() -> bool:
    """Whether a provider in this process would find cuDNN. If so, that is now loaded."""
    try:
        ctypes.CDLL(_CUDNN, winmode=0)  # which also searches PATH
    except OSError:
        return False
    return True


if sys.platform == "win32":
    from ctypes import wintypes

    def _modules() -> list[str]:
        import _winapi

        handles, size = (wintypes.HMODULE * 4096)(), wintypes.DWORD()
        this_process = wintypes.HANDLE(-1)
        ctypes.WinDLL("kernel32").K32EnumProcessModules(
            this_process, handles, ctypes.sizeof(handles), ctypes.byref(size)
        )
        found = []
        for handle in handles[: size.value // ctypes.sizeof(wintypes.HMODULE)]:
            with contextlib.suppress(OSError):  # it has just been unloaded
                found.append(_winapi.GetModuleFileName(handle or 0))
        return found

    def folders() -> tuple[str, ...]:
        """Those given to `os.add_dll_directory`, which only the loader itself can list."""
        ntdll, path, unused = ctypes.WinDLL("ntdll"), ctypes.c_wchar_p(), ctypes.c_wchar_p()
        user_folders = 0x400  # LOAD_LIBRARY_SEARCH_USER_DIRS
        if not hasattr(ntdll, "LdrGetDllPath") or ntdll.LdrGetDllPath(
            None, user_folders, ctypes.byref(path), ctypes.byref(unused)
        ):
            return ()
        found = tuple(dict.fromkeys(filter(None, (path.value or "").split(";"))))
        ntdll.RtlReleasePath(path)
        return found

    def add_folders(added: Iterable[str]) -> None:
        for folder in added:
            if folder not in _kept:
                with contextlib.suppress(OSError):
                    _kept[folder] = os.add_dll_directory(folder)

else:

    def _modules() -> list[str]:
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            return list(map(os.fsdecode, re.findall(rb" r-xp [^/\n]*(/.*)", maps.read())))
        return []

    def folders() -> tuple[str, ...]:
        return ()

    def add_folders(added: Iterable[str]) -> None:
        """Here a library finds its neighbours by itself."""
