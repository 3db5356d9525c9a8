"""What could change a verdict, as far as it can be seen without loading any driver."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys

from safeort._base import VERSION, plugin_wheels, vendors
from safeort._devices import store
from safeort._model.files.snapshot import Snapshot
from safeort._model.plain import Json
from safeort._system import libraries
from safeort._workers import interpreter

_VARIABLES = (
    "LD_", "DYLD_", "OCL_", "OPENCL_", "ZE_", "ZES_", "NEO", "CUDA_", "NVIDIA_", "HIP_", "ROCR_",
    "VK_", "OV_", "OPENVINO_", "INTEL_", "ORT_", "DML_",
)  # fmt: skip
_PACKAGES = ("onnxruntime", "openvino", "windowsml")
_LIBRARIES = ("libOpenCL", "libze_", "libigdrcl", "libcuda", "libcudnn", "libnvinfer", "libvulkan")
_WINDOWS_CLASSES = (
    "{4d36e968-e325-11ce-bfc1-08002be10318}",  # display adapters
    "{f01a9d53-3ff6-48d2-9f97-c8a7004be10c}",  # compute accelerators, which is where NPUs are
)


_SAMPLES, _SAMPLE = 64, 16 << 10


def model(snapshot: Snapshot) -> str:
    """Tells models apart by their content, wherever they lie. A large one is only sampled.

    One that was not copied goes by its files' names, sizes and times.
    """
    files = [(path, stamp and stamp[2:4]) for path, stamp in snapshot.stamps.items()]
    digest = hashlib.sha256(b"" if snapshot.copied else ascii(files).encode())
    for blob in (snapshot.model, snapshot.weights):
        content = blob.view()
        digest.update(b"%d " % len(content))
        for start in range(0, len(content), max(_SAMPLE, len(content) // _SAMPLES)):
            digest.update(content[start : start + _SAMPLE])
        digest.update(content[-_SAMPLE:])
    return digest.hexdigest()[:32]


def current() -> list[Json]:
    return [VERSION, sys.version, drivers()]


def surroundings() -> str:
    """Where a missing library may yet come from. A change there ends a bad verdict only."""
    wheels = [_file(path) for path in libraries.in_cuda_wheels()]
    return store.digest([os.environ.get("PATH"), libraries.folders(), wheels])


def nvidia() -> str:
    """The version of NVIDIA's kernel module on Linux."""
    with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as file:
        return file.read().strip()
    return ""


def drivers() -> list[Json]:
    """The runtimes, the drivers under them, and the variables that choose among those."""
    variables = {
        key: value
        for key, value in os.environ.items()
        if key.startswith(_VARIABLES) and key not in vendors.TELEMETRY_OFF
    }
    # An install rewrites the package's files; that is quicker to see than its version.
    names = (*_PACKAGES, *sorted(plugin_wheels.installed().values()))
    packages = [_file(origin) for name in names if (origin := vendors.location(name))]
    if bundle := interpreter.bundle():  # a one-file app unpacks anew on each launch
        variables = {key: value.replace(bundle[0], "") for key, value in variables.items()}
        packages = [_file(bundle[1])]
    return [variables, packages, _drivers()]


def _file(path: str) -> list[Json]:
    try:
        status = os.stat(path)
    except OSError:
        return [path]
    return [path, status.st_size, status.st_mtime_ns]


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


if sys.platform == "win32":

    def driver_of(label: str) -> str:
        """The version of the driver for the hardware of that name, where the system lists it."""
        return next((version for name, version in _adapters() if name and name in label), "")

    def _adapters() -> list[tuple[str, str]]:
        import winreg

        found = []
        for guid in _WINDOWS_CLASSES:
            for index in range(16):
                key = rf"SYSTEM\CurrentControlSet\Control\Class\{guid}\{index:04}"
                with (
                    contextlib.suppress(OSError),
                    winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as k,
                ):
                    name = str(winreg.QueryValueEx(k, "DriverDesc")[0])
                    found.append((name, str(winreg.QueryValueEx(k, "DriverVersion")[0])))
        return found

    def _drivers() -> list[Json]:
        folders = os.environ.get("PATH", "").split(os.pathsep)
        cuda = [f for f in folders if "cuda" in f.lower() or "cudnn" in f.lower()]
        return [list(sys.getwindowsversion()[:3]), os.environ.get("SESSIONNAME"), _adapters(), cuda]

else:

    def driver_of(label: str) -> str:
        """Only Windows has a list."""
        return ""

    def _drivers() -> list[Json]:
        vendors = "/etc/OpenCL/vendors"
        files = ["/etc/ld.so.cache", *(f"{vendors}/{name}" for name in _listing(vendors))]
        for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
            if folder == getattr(sys, "_MEIPASS", None):
                continue
            files += [f"{folder}/{n}" for n in _listing(folder) if n.startswith(_LIBRARIES)]
        nodes = [_listing("/dev/dri"), _listing("/dev/accel"), _listing("/proc/driver/nvidia/gpus")]
        return [list(os.uname()[1:]), nvidia(), nodes, [_file(path) for path in files + _vulkan()]]

    def _vulkan() -> list[str]:
        """Each Vulkan driver's manifest and library."""
        chosen = os.environ.get("VK_DRIVER_FILES") or os.environ.get("VK_ICD_FILENAMES")
        files = []
        for place in (chosen or "/etc/vulkan/icd.d:/usr/share/vulkan/icd.d").split(":"):
            for manifest in [os.path.join(place, name) for name in _listing(place)] or [place]:
                files.append(manifest)
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    library = json.loads(store.read(manifest))["ICD"]["library_path"]
                    files.append(os.path.join(os.path.dirname(manifest), library))
        return files
