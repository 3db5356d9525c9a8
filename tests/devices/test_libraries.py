"""Vendors' libraries that lie off the system's search path. A small one stands in for CUDA's."""

import os
import shutil
import subprocess
import sys

import pytest

import safeort
from safeort._base.control import Control
from safeort._devices import names
from safeort._runtimes import inheritance
from safeort._system import libraries
from safeort._workers.host.throwaway import Throwaway

from support import WINDOWS, script
from support.models import add


@pytest.fixture
def cuda(tmp_path):
    """A wheel's folder, in which cuBLAS can be loaded only after the runtime that it needs."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("needs Linux and gcc")
    folder = tmp_path / "nvidia/cu 99/lib"
    folder.mkdir(parents=True)
    for name, code, needs in (
        ("libcudart.so.99", "int a() { return 1; }", []),
        ("libcublas.so.99", "int a(); int b() { return a(); }", ["libcudart.so.99"]),
    ):
        flags = ["-shared", "-fPIC", f"-Wl,--no-as-needed,-soname,{name}"]
        command = ["gcc", *flags, "-o", name, *needs, "-xc", "-"]
        subprocess.run(command, input=code.encode(), cwd=folder, check=True)
    return folder


def test_libraries_that_the_host_preloaded_reach_its_gpu_workers_only(gpu, cuda):
    script(
        """
        import ctypes
        held = [ctypes.CDLL(f"{FOLDER}/lib{name}.so.99") for name in ("cudart", "cublas")]
        for device in ("webgpu", "cpu"):
            with safeort.InferenceSession(add(1), device=device, isolated=True) as session:
                maps = open(f"/proc/{session.worker_pids[0]}/maps").read()
                assert (f"{FOLDER}/libcublas.so.99" in maps) == (device == "webgpu")
        """,
        FOLDER=str(cuda),
    )


def test_cuda_is_found_in_its_wheels(cuda):
    script(
        """
        import ctypes, sys
        from safeort._runtimes import inheritance
        sys.path.insert(0, SITE)
        inheritance.load_libraries(["CUDAExecutionProvider"])
        assert ctypes.CDLL("libcublas.so.99").b() == 1
        """,
        prelude=False,
        SITE=str(cuda.parents[2]),
    )


@pytest.mark.skipif(not WINDOWS, reason="needs Windows")
def test_dll_folders_reach_workers(tmp_path):
    with os.add_dll_directory(str(tmp_path)):
        settings = inheritance.capture()
    with Throwaway(names.CPU, settings, Control(60, "load")) as worker:
        assert str(tmp_path) in worker.ask(libraries.folders)
    assert str(tmp_path) not in libraries.folders()


def test_a_cuda_provider_that_cannot_start_says_which_library_it_lacks(cache):
    built_in = "CUDAExecutionProvider" in safeort.get_available_providers()
    if not built_in or shutil.which("nvidia-smi"):
        pytest.skip("needs onnxruntime-gpu on a machine without CUDA")
    with pytest.raises(safeort.DeviceUnavailableError, match=r"libcu\w+\.so|\w+\.dll"):
        safeort.InferenceSession(add(1), device="cuda")


@pytest.mark.skipif("FAULTS_LIBRARY" not in os.environ or not WINDOWS, reason="needs a spare DLL")
def test_cudnn_finds_its_parts_by_their_bare_names(tmp_path):
    parts = {"cudnn": "cudnn_engines_precompiled64_9.dll", "cuda_nvrtc": "nvrtc-builtins64_129.dll"}
    for wheel, name in (
        *parts.items(),
        ("cudnn", "cudnn64_9.dll"),
        ("cuda_nvrtc", "nvrtc64_120_0.dll"),
    ):
        (tmp_path / "nvidia" / wheel / "bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(os.environ["FAULTS_LIBRARY"], tmp_path / "nvidia" / wheel / "bin" / name)
    script(
        """
        import ctypes, sys
        from safeort._runtimes import inheritance
        from safeort._system import libraries
        sys.path.insert(0, SITE)
        assert not libraries.has_cudnn()
        inheritance.load_libraries(["CUDAExecutionProvider"])
        assert libraries.has_cudnn()
        assert all(ctypes.windll.kernel32.LoadLibraryA(name.encode()) for name in PARTS)
        """,
        prelude=False,
        SITE=str(tmp_path),
        PARTS=list(parts.values()),
    )


def test_an_openvino_that_is_too_old_says_so_and_spares_the_rest(tmp_path):
    (tmp_path / "openvino").mkdir()
    (tmp_path / "openvino/__init__.py").write_text("__version__ = '2025.2.0-19140-c01cd93e24d'")
    script(
        """
        sys.path.insert(0, SITE)
        with pytest.raises(ImportError, match="2025.2.0 is too old"):
            import safeort.openvino
        with pytest.warns(safeort.FallbackWarning, match="too old.*2025.4 or later"):
            with safeort.InferenceSession(add(1), device=["openvino:CPU", "cpu"]) as session:
                assert session.device == "cpu"
        """,
        SITE=str(tmp_path),
    )
