"""What safeort knows about each of onnxruntime's execution providers, as one table."""

from collections.abc import Mapping
from typing import NamedTuple

CPU_PROVIDER = "CPUExecutionProvider"
DIRECTML = "DmlExecutionProvider"
WINML = "winml"  # not a provider: stands for whichever one Windows ML has for `device_type`
DRIVERLESS = (CPU_PROVIDER, "AzureExecutionProvider")


class Traits(NamedTuple):
    """One provider. The defaults are the cautious guesses for a provider that we don't know."""

    stem: str = ""  # its full name, less "ExecutionProvider"
    on_cpu: bool = False  # it computes on the CPU
    npu: bool = False
    half: bool = False  # it may compute a float32 model in 16 bits without being asked to
    takes_turns: bool = True  # its sessions can't be loaded, run or freed from two threads at once
    caches_by_path: bool = True  # it may keep what it compiles, under the name of the model's path
    slow_to_compile: bool = False  # even a small model may take minutes to load
    takes_every_model: bool = False  # it runs any float model, so a refusal is the device's fault
    indexed: bool = True  # or else, when built in, it has one device and would ignore an index
    memory: str = ""  # its values' `device_name()`. A plugin's is a general one, such as "gpu"
    opaque_addresses: bool = False  # an address only names a buffer, and takes no offset
    checks_uploads: bool = False  # a binding raises if it fails to copy an input to the device
    needs_cuda: bool = False  # it needs CUDA's libraries
    addresses: tuple[str, ...] = ()  # its options whose values are addresses in the process
    named_options: Mapping[str, str] = {}
    automatic: str = ""  # the kind of real hardware on which "auto" uses its plugin
    # If its cache ignores the model's weights: the option that goes into the cached files' names,
    cache_prefix: str = ""
    cache_variable: str = ""  # and the variable that turns the cache on if it is given no options
    bad_shape: str = ""  # what it says when a run's shapes are not those that it compiled for
    leftovers: str = ""  # a glob for the temporary files that it leaves if process {pid} is killed
    system: str = ""  # the only `sys.platform` that has it
    extra: str = ""  # safeort's extra that installs a build of onnxruntime with it
    wheel: str = ""  # the wheel that adds it to any build

    @property
    def name(self) -> str:
        return f"{self.stem}ExecutionProvider"


_STREAM = "user_compute_stream"
_ALLOCATOR = ("external_alloc", "external_free", "external_empty_cache")
_CUDA_ADDRESSES = (_STREAM, *(f"gpu_{name}" for name in _ALLOCATOR))
_MIGRAPHX_ADDRESSES = tuple(f"{ep}_{name}" for ep in ("migx", "migraphx") for name in _ALLOCATOR)
_OUTSIDE_PROFILE = "IExecutionContext::setInputShape()"

_ROWS = (
    Traits("ACL", on_cpu=True, caches_by_path=False),
    Traits("ArmNN"),
    Traits("Azure", on_cpu=True, takes_turns=False, caches_by_path=False),
    Traits("CANN", npu=True, memory="cann"),
    Traits("CoreML", indexed=False, system="darwin", leftovers="onnxruntime-*-*-*-*-*-{pid}-*",
           half=True, named_options={"ModelFormat": "MLProgram"}),  # the default format is float16
    Traits("CPU", on_cpu=True, takes_turns=False, caches_by_path=False),
    Traits("CUDA", takes_turns=False, caches_by_path=False, takes_every_model=True,
           memory="cuda", checks_uploads=True, needs_cuda=True, addresses=_CUDA_ADDRESSES,
           extra="gpu"),
    Traits("Dml", caches_by_path=False, takes_every_model=True,
           memory="dml", opaque_addresses=True, checks_uploads=True,
           system="win32", extra="directml"),
    Traits("Dnnl", on_cpu=True, takes_turns=False, caches_by_path=False, indexed=False),
    Traits("MIGraphX", slow_to_compile=True, memory="cuda", addresses=_MIGRAPHX_ADDRESSES),
    Traits("Nnapi", half=True),
    Traits("NvTensorRTRTX", slow_to_compile=True, memory="cuda", bad_shape=_OUTSIDE_PROFILE,
           addresses=(_STREAM, "user_aux_stream_array", "nv_onnx_bytestream",
                      "nv_external_data_bytestream")),
    Traits("OpenVINO", half=True, takes_every_model=True,
           addresses=("context",), extra="openvino-ep"),
    Traits("QNN", npu=True, automatic="NPU"),
    Traits("Rknpu", npu=True),
    Traits("ROCM", caches_by_path=False, memory="cuda", addresses=_CUDA_ADDRESSES),
    Traits("Tensorrt", takes_turns=False, slow_to_compile=True, checks_uploads=True,
           memory="cuda", needs_cuda=True, extra="gpu", bad_shape=_OUTSIDE_PROFILE,
           addresses=(_STREAM, "trt_onnx_bytestream", "trt_external_data_bytestream"),
           cache_prefix="trt_engine_cache_prefix",
           cache_variable="ORT_TENSORRT_ENGINE_CACHE_ENABLE"),
    Traits("VitisAI", npu=True, indexed=False),
    Traits("VSINPU", npu=True),
    Traits("WebGpu", caches_by_path=False, indexed=False, automatic="GPU",
           addresses=("webgpuInstance", "webgpuDevice", "dawnProcTable"),
           memory="webgpu", opaque_addresses=True, wheel="onnxruntime-ep-webgpu"),
    Traits("WinML", system="win32"),
    Traits("Xnnpack", on_cpu=True, takes_turns=False, caches_by_path=False, indexed=False),
)  # fmt: skip
TRAITS = {row.stem.lower(): row for row in _ROWS}  # by short name
UNKNOWN = Traits()

NAMED_MEMORY = frozenset(row.memory for row in _ROWS if row.memory)
OPAQUE_MEMORY = frozenset(row.memory for row in _ROWS if row.opaque_addresses)
BAD_SHAPE = frozenset(row.bad_shape for row in _ROWS if row.bad_shape)
_ADDRESSES = frozenset(option for row in _ROWS for option in row.addresses)


def is_address(key: str) -> bool:
    """Whether a provider's option, or a config entry "ep.<provider>.<option>", is an address.

    Any provider's will do, because a plugin may offer one of these under another name.
    """
    return (key.rpartition(".")[2] if key.startswith("ep.") else key) in _ADDRESSES


def traits(provider: str) -> Traits:
    """The row for a provider's full or short name."""
    return TRAITS.get(short_name(provider), UNKNOWN)


def short_name(provider: str) -> str:
    return "".join(filter(str.isalnum, provider.lower())).removesuffix("executionprovider")


def device_name(provider: str, options: Mapping[str, str]) -> str:
    """The device that an onnxruntime provider stands for."""
    short, index = short_name(provider), options.get("device_id")
    if short in ("cpu", "azure"):  # Azure's provider adds operators, not a device
        return "cpu"
    if short == "openvino":
        return f"openvino-ep:{options.get('device_type', 'CPU')}"
    if short == "cuda" or (index and (short == "dml" or index != "0")):
        return f"{short}:{index or 0}"
    return short
