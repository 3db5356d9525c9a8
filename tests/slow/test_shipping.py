"""Applications built with PyInstaller and Nuitka, and a C program that embeds Python."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

import pytest

from support import ROOT, linux_only
from support.models import add

pytestmark = [linux_only, pytest.mark.timeout(600)]

# For each device named on its command line: the sums in both modes, and after a worker's crash.
APP = """
import json, os, sys
import numpy as np
import safeort.testing

print("main ran", flush=True)
with open("starts", "a") as file:
    file.write("x")
feed, report = {"x": np.zeros(4, "f")}, {}
for device in os.environ["DEVICES"].split():
    try:
        with safeort.InferenceSession("model.onnx", device=device, isolated=True, retries=1) as far:
            safeort.testing.crash_next_run(far)
            report[device] = [float(far.run(None, feed)[0].sum()), far.stats().crashes]
        with safeort.InferenceSession("model.onnx", device=device) as near:
            report[device].append(float(near.run(None, feed)[0].sum()))
    except safeort.SafeOrtError as error:
        report[device] = f"{type(error).__name__}: {error}"
print(json.dumps(report))
"""
WORKS = [4.0, 1, 4.0]
SITE = [path for path in sys.path if os.path.isabs(path) and "site-packages" in path]


def build(*command, cwd):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "CFLAGS": "-O0"}
    variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), variables["PATH"]])
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def launch(folder, *command, devices="cpu", **variables):
    """Run APP in `folder`, with nothing on the PATH that could be taken for its Python."""
    (folder / "model.onnx").write_bytes(add(1))
    (folder / "starts").write_text("")
    variables |= {"DEVICES": devices, "SAFEORT_CACHE_DIR": str(folder / "cache"), "PATH": "/none"}
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def pyinstaller(folder, source, *options):
    (folder / "app.py").write_text(source)
    build(sys.executable, "-m", "PyInstaller", *options, "app.py", cwd=folder)


def test_a_plain_pyinstaller_build_needs_no_flag_and_no_freeze_support(tmp_path):
    plugins = """
from safeort._base import plugin_wheels, vendors
from safeort._base.control import Control
from safeort._model.recipe import Target
from safeort._model.settings import ProcessSettings
from safeort._workers.host.throwaway import Throwaway
with Throwaway(Target("cpu", "onnxruntime"), ProcessSettings(), Control(60)) as worker:
    assert worker.ask(plugin_wheels.find, "webgpu")[0] == "WebGpuExecutionProvider"
assert "onnxruntime" in vendors.wheel_versions()
"""
    assert find_spec("onnxruntime_ep_webgpu")
    pyinstaller(tmp_path, APP + plugins)
    moved = shutil.move(tmp_path / "dist/app", tmp_path / "my äpp")
    report = launch(tmp_path, f"{moved}/app", devices="cpu openvino:CPU")
    assert report == {"cpu": WORKS, "openvino:CPU": WORKS}
    assert (tmp_path / "starts").read_text() == "x"  # no worker ran any of the main script


def test_a_one_file_pyinstaller_build_can_leave_openvino_out(tmp_path):
    excluded = ["--exclude-module", "openvino", "--exclude-module", "onnxruntime_ep_webgpu"]
    pyinstaller(tmp_path, f"import safeort\nsafeort.freeze_support()\n{APP}", "-F", *excluded)
    report = launch(tmp_path, tmp_path / "dist/app", devices="cpu openvino:CPU")
    assert report["cpu"] == WORKS and "OpenVINO is not installed" in report["openvino:CPU"]
    assert "site-packages/openvino/" not in (tmp_path / "build/app/PKG-00.toc").read_text()


def test_the_desktop_guide_ships_as_written(tmp_path):
    page = (ROOT / "docs/desktop.md").read_text("utf-8")
    source = "".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))
    copy, package = (re.search(f"^{s} .*", page, re.M)[0] for s in ("python -c", "pyinstaller"))
    build(*shlex.split(copy), cwd=tmp_path)
    pyinstaller(tmp_path, source, "--exclude-module=openvino", *shlex.split(package)[1:-1])
    (tmp_path / "model.onnx").unlink()
    done = subprocess.run(tmp_path / "dist/app/app", capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and f"```text\n{done.stdout}```" in page, done.stdout + done.stderr


def test_nuitka(tmp_path):
    """To keep the build short, safeort goes in as bytecode and the rest is found where it lies."""
    start = f"""
import os, sys
sys.path += {[*SITE, sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED")]!r}
import safeort
if not os.environ.get("FORGET"):
    safeort.freeze_support()
"""
    (tmp_path / "app.py").write_text(start + APP)
    large = "asyncio email http logging multiprocessing sqlite3 ssl unittest urllib xml xmlrpc"
    build(
        *(sys.executable, "-m", "nuitka", "--mode=standalone", "--lto=no", "--disable-ccache"),
        "--noinclude-custom-mode=safeort:bytecode",
        "--nofollow-import-to=numpy,onnxruntime,openvino,typing_extensions,windowsml",
        *(f"--nofollow-import-to={name}" for name in large.split()),
        "--no-deployment-flag=excluded-module-usage",
        "app.py",
        cwd=tmp_path,
    )
    app = tmp_path / "app.dist/app.bin"
    report = launch(tmp_path, app, devices="cpu openvino:CPU")
    assert report == {"cpu": WORKS, "openvino:CPU": WORKS}
    assert "safeort.freeze_support()" in launch(tmp_path, app, FORGET="1")["cpu"]


EMBEDDER = r"""
#include <Python.h>

int main(int argc, char **argv) {
    PyConfig config;
    PyConfig_InitPythonConfig(&config);
    config.parse_argv = 0;
    if (!getenv("NO_ARGV"))
        PyConfig_SetBytesArgv(&config, argc, argv);
    PyStatus status = Py_InitializeFromConfig(&config);
    if (PyStatus_Exception(status))
        Py_ExitStatusException(status);
    return PyRun_SimpleString(getenv("CODE")) || Py_FinalizeEx();
}
"""


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder, setting = tmp_path_factory.mktemp("embedder"), sysconfig.get_config_var
    (folder / "main.c").write_text(EMBEDDER)
    build(
        *("gcc", "main.c", "-o", "python-studio", "-rdynamic", f"-I{setting('INCLUDEPY')}"),
        *(f"-L{setting('LIBDIR')}", f"-L{setting('LIBPL')}", f"-Wl,-rpath,{setting('LIBDIR')}"),
        f"-lpython{setting('LDVERSION')}",
        *shlex.split(f"{setting('LIBS')} {setting('SYSLIBS')}"),
        cwd=folder,
    )

    def run(folder, setup="", home=sys.base_prefix, program=folder / "python-studio", **variables):
        code = f"import sys; sys.path += {[str(ROOT), *SITE]!r}\n{setup}\n{APP}"
        return launch(folder, program, "--flag", CODE=code, PYTHONHOME=str(home), **variables)[
            "cpu"
        ]

    return run


def test_an_embedder_uses_the_python_that_is_installed_with_its_library(embedder, tmp_path):
    assert embedder(tmp_path, "assert sys.executable.endswith('python-studio')") == WORKS
    # With no arguments, Python takes the first python3 on the PATH for its executable.
    (tmp_path / "python3").write_text("#!/bin/sh\nexit 1")
    (tmp_path / "python3").chmod(0o755)
    assert embedder(tmp_path, f"sys.executable = '{tmp_path}/python3'", NO_ARGV="1") == WORKS


def test_an_embedder_with_no_python_is_told_what_to_set(embedder, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/lib").symlink_to(f"{sys.base_prefix}/lib")

    def choosing(path):
        setup = f"import multiprocessing; multiprocessing.set_executable({path!r})" * bool(path)
        return embedder(tmp_path, setup, tmp_path / "home")

    for path in ("", "/no/python"):
        error = choosing(path)
        assert error.startswith("UnsupportedError") and "multiprocessing.set_executable" in error
        assert (tmp_path / "starts").read_text() == "x"
    assert choosing(os.path.realpath(sys.executable)) == WORKS
