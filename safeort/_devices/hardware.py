"""Naming the hardware behind a target, and its driver. This loads drivers: it runs in probes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import struct
import sys
from typing import Any, NamedTuple

from safeort import _runtimes
from safeort._base import vendors
from safeort._base.control import Control
from safeort._devices import fingerprint, screening
from safeort._model.plain import Json
from safeort._model.providers import CPU_PROVIDER, DIRECTML, device_name, short_name, traits
from safeort._model.recipe import Target, providers_in
from safeort._runtimes.onnxruntime.native_types import EpDevice
from safeort.errors import DeviceUnavailableError, SafeOrtError

_NVIDIA = 0x10DE
_VULKAN_CPU = 4  # VK_PHYSICAL_DEVICE_TYPE_CPU
_LOGGED = re.compile(r"\[([EW]):onnxruntime[^\]]*\] (?:.*\] : \d+ : \w+ : )?([^\x1b]*)")


class Hardware(NamedTuple):
    missing: str = ""  # how it is known not to be there
    label: str = ""
    driver: str = ""
    others: tuple[str, ...] = ()  # the names of further devices that came to light


_NONE = Hardware("no working device or driver was found")
_EMULATED = Hardware("it would only be emulated on the CPU")


def describe(target: Target) -> list[Json]:
    """The fields of `Hardware`. What can't be found out stays empty, and never fails a probe."""
    try:
        _runtimes.require(target.runtime)
        found = _openvino(target) if target.runtime == "openvino" else _onnxruntime(target)
    except Exception as error:
        found = Hardware(str(error) if isinstance(error, DeviceUnavailableError) else "")
    driver = found.driver or fingerprint.driver_of(found.label)
    return [found.missing, found.label, driver, list(found.others)]


def complaint(target: Target, entries: dict[str, str]) -> str:
    """Why a provider doesn't start, such as a library that it lacks, which is only logged."""
    import tempfile

    from safeort._devices import known_answer

    with contextlib.suppress(OSError), tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        try:
            os.dup2(log.fileno(), 2)
            with contextlib.suppress(SafeOrtError):
                _runtimes.load(known_answer.recipe(entries), target, Control()).close(True)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        text = log.read(1 << 16).replace(b"\0", b"").decode(errors="replace")  # wide on Windows
        if logged := _LOGGED.findall(text):  # the first error, or else the first warning
            return " ".join(min(logged, key=lambda line: line[0])[1].split())[:1000]
    return ""


def _openvino(target: Target) -> Hardware:
    from safeort._runtimes.openvino import core

    lease, device = core.lease(), target.name.partition(":")[2]
    try:
        label = str(lease.core.get_property(device, "FULL_DEVICE_NAME")).strip()
    except RuntimeError:
        return _NONE
    if device == "NPU":
        return Hardware("", label, str(lease.core.get_property(device, "NPU_DRIVER_VERSION")))
    numbers = lease.core.get_property(device, "AVAILABLE_DEVICES") if device == "GPU" else ()
    return Hardware("", label, "", tuple(f"openvino:GPU.{n}" for n in numbers[1:]))


def _onnxruntime(target: Target) -> Hardware:
    from safeort._runtimes.onnxruntime import process_state, providers

    process_state.apply()
    chosen, calls = providers.choose(target)
    name, options = (*chosen, *providers_in(calls), ("", {}))[0]
    if traits(name).needs_cuda:
        return _cuda(name, int(options.get("device_id", 0)))
    offered = providers.devices_of(name)
    if name == CPU_PROVIDER:
        built_in = vendors.onnxruntime().get_available_providers()
        others = tuple(device_name(provider, {}) for provider in built_in)
        return Hardware("", _label(offered[0]), "", others if target.name == "cpu" else ())
    numbers = [d.ep_options.get("device_id", str(i)) for i, d in enumerate(offered)]
    others = tuple(device_name(name, {"device_id": number}) for number in numbers)
    device: EpDevice | None
    if calls and calls[0][0] == "add_provider_for_devices":
        device = providers.find_device(calls[0][1][0][0])
    elif name == DIRECTML:
        device = dict(zip(numbers, offered, strict=True)).get(options.get("device_id", "0"))
    else:
        device = providers.pick(offered, options.get("device_id", ""))
    real = screening.needs_hardware(target)
    if real and device and device.device.metadata.get("is_virtual") == "1":
        return _EMULATED  # offered so that models can be compiled for another machine
    if short_name(name) == "webgpu" and sys.platform == "linux":
        return _vulkan(device.device.device_id if device else 0, real)._replace(others=others)
    if device is None:
        return (_NONE if name == DIRECTML else Hardware())._replace(others=others)
    adapter = device.device.metadata.get("DxgiAdapterNumber")
    driver = _direct3d_driver(int(adapter)) if adapter else ""
    return Hardware("", _label(device), driver, others if target.name != "winml" else ())


def _label(device: EpDevice) -> str:
    return str(device.device.metadata.get("Description") or device.device.vendor)


def _direct3d_driver(number: int) -> str:
    if sys.platform != "win32":
        return ""
    else:
        import uuid

        def call(this: Any, slot: int, *arguments: object) -> int:
            method = ctypes.WINFUNCTYPE(ctypes.c_long)(this[0][slot])
            method.argtypes = [ctypes.c_void_p] * (1 + len(arguments))
            return int(method(this, *arguments))

        factory_id = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387").bytes_le  # IDXGIFactory1
        device_id = uuid.UUID("54ec77fa-1377-44e6-8c32-88fd5f44c84c").bytes_le  # IDXGIDevice
        factory, adapter = (ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))() for _ in range(2))
        version = (ctypes.c_uint16 * 4)()
        failed = (
            ctypes.WinDLL("dxgi").CreateDXGIFactory1(factory_id, ctypes.byref(factory))
            or call(factory, 7, number, ctypes.byref(adapter))  # EnumAdapters
            or call(adapter, 9, device_id, version)  # CheckInterfaceSupport
        )
        for each in filter(None, (adapter, factory)):
            call(each, 2)  # Release
        return "" if failed else ".".join(map(str, reversed(version)))


def _cuda(provider: str, index: int) -> Hardware:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return _NONE
    count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return _NONE if status == 100 else Hardware()  # CUDA_ERROR_NO_DEVICE
    if cuda.cuDeviceGet(ctypes.byref(device), index):
        return _NONE
    cuda.cuDeviceGetName(name, len(name), device)
    others = tuple(device_name(provider, {"device_id": str(n)}) for n in range(count.value))
    return Hardware("", name.value.decode(errors="replace"), fingerprint.nvidia(), others)


def _vulkan(device_id: int, real: bool) -> Hardware:
    """WebGPU's adapter on Linux, which onnxruntime knows only by its numbers."""
    adapters = []
    with contextlib.suppress(OSError):
        vulkan, instance = ctypes.CDLL("libvulkan.so.1"), ctypes.c_void_p()
        request = ctypes.create_string_buffer(struct.pack("i", 1), 64)  # VkInstanceCreateInfo
        if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)) == 0:
            count, handles = ctypes.c_uint32(16), (ctypes.c_void_p * 16)()
            vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
            for handle in filter(None, handles):
                properties = ctypes.create_string_buffer(1024)  # VkPhysicalDeviceProperties
                vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
                adapters.append(struct.unpack_from("4x4I256s", properties))
            vulkan.vkDestroyInstance(instance, None)
    if not adapters:
        return _NONE
    version, vendor, _, kind, name = min(
        adapters, key=lambda adapter: (adapter[3] == _VULKAN_CPU, adapter[2] != device_id)
    )
    if real and kind == _VULKAN_CPU:  # as on a virtual machine whose display passes for a GPU
        return _EMULATED
    if vendor == _NVIDIA:  # which packs its version in a way of its own
        driver = f"{version >> 22}.{version >> 14 & 0xFF}.{version >> 6 & 0xFF:02}"
    else:
        driver = f"{version >> 22}.{version >> 12 & 0x3FF}.{version & 0xFFF}"
    return Hardware("", name.partition(b"\0")[0].decode(errors="replace"), driver)
