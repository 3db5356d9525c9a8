"""Native stacks, from real faults in a small worker that does nothing else."""

import contextlib
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from safeort._crash import Collector, Evidence, dumps, machine_code

from support import TESTS, WINDOWS, drivers, environment, linux_only, source, until, x86_only
from support.models import DIVIDE, add

pytestmark = pytest.mark.skipif(
    sys.platform == "darwin", reason="the faults are those of Linux and Windows"
)

windows_only = pytest.mark.skipif(not WINDOWS, reason="needs Windows")

LIBRARY = "faults.dll" if WINDOWS else "libfaults.so"
PYTHON = sys._base_executable if WINDOWS else sys.executable  # a venv's is only a launcher there
WORKER = """
import ctypes, importlib.util, json, os, signal, sys, threading
sys.modules["safeort"] = importlib.util.module_from_spec(importlib.util.find_spec("safeort"))
from safeort import _crash
if sys.platform == "win32":
    ctypes.windll.kernel32.SetErrorMode(0x8003)
else:
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(int(sys.argv[2]), 5)
config = json.loads(sys.argv[1])
_crash.install(config)
free, holding = ctypes.CDLL(sys.argv[3]), ctypes.PyDLL(sys.argv[3])  # the second keeps the GIL

def serve(call):
    def work():
        print(_crash.enter_thread(), flush=True)
        call()
    thread = threading.Thread(target=work)
    thread.start()
    return thread
"""


def build(path, *flags):
    if not shutil.which(compiler := os.environ.get("CC", "gcc")):
        pytest.skip(f"needs {compiler}")
    flags = ("-w", "-shared", *(() if WINDOWS else ("-fPIC", "-pthread")), *flags)
    subprocess.run([compiler, *flags, TESTS / "support/faults.c", "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Wine has no compiler, so FAULTS_LIBRARY may name one that was built outside it."""
    return os.environ.get("FAULTS_LIBRARY") or build(tmp_path_factory.mktemp("faults") / LIBRARY)


@pytest.fixture
def start(library, tmp_path_factory):
    with contextlib.ExitStack() as cleanup:

        def start(code, dump_dir=None, env=None):
            collector = Collector(dump_dir)
            cleanup.callback(collector.close)
            files = [collector.file.fileno()] if collector.file else []
            arguments = json.dumps(collector.config), str(*files), str(library)
            # A file, because a driver's helper process may keep a pipe open after the crash.
            log = cleanup.enter_context(open(tmp_path_factory.mktemp("worker") / "stderr", "w"))
            worker = subprocess.Popen(
                [PYTHON, "-c", WORKER + source(code, prelude=False), *arguments],
                env=environment(**env or {}),
                pass_fds=files,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            worker.log = Path(log.name)
            cleanup.enter_context(worker)
            cleanup.callback(worker.kill)
            collector.attach(worker.pid)
            return worker, collector

        yield start


def outcome(worker, collector):
    worker.wait(100)
    stderr = worker.log.read_text(errors="replace")
    return worker.returncode, stderr, collector.after_crash(stderr)


def first_in(module, stack):
    return next(frame for frame in stack if frame.startswith(module))


def stuck_at(collector, thread_id=0):
    """Asks until the answer is whole: a busy machine can outlast the collector's patience."""
    return until(lambda: (e := collector.while_stuck(thread_id)).native_stack[2:] and e)


if WINDOWS:
    ENDINGS = {"segv": 0xC0000005, "abort": 0xC0000409, "divide": 0xC0000094, "illegal": 0xC000001D}
    ENDINGS |= {"bad_call": 0xC0000005, "null_call": 0xC0000005}
else:
    ENDINGS = {"segv": -11, "abort": -6, "divide": -8, "illegal": -4, "bus": -7}
    ENDINGS |= {"bad_call": -11, "null_call": -11, "double_free": -6, "smash": -6}
if machine_code.architecture() != "x64":
    del ENDINGS["divide"]  # ARM gives zero


@pytest.mark.parametrize("fault", ENDINGS)
def test_a_fault_on_a_native_thread_while_another_holds_the_gil(start, fault):
    code, stderr, found = outcome(*start(f"holding.on_thread(free.fault_{fault})"))
    assert (code, found.module, found.minidump) == (ENDINGS[fault], LIBRARY, None)
    assert first_in(LIBRARY, found.native_stack).startswith(f"{LIBRARY}!fault_{fault}+0x")
    if fault in ("segv", "divide", "illegal", "bus"):
        assert found.native_stack[0].startswith(LIBRARY)
    assert 'File "<string>"' in stderr


@pytest.mark.parametrize("call", ["free.fault_abort()", "serve(holding.fault_abort).join()"])
def test_the_stack_goes_on_to_the_interpreter(start, call):
    code, _, found = outcome(*start(call))
    assert (code, found.module) == (ENDINGS["abort"], LIBRARY)
    assert any("PyEval_EvalFrame" in frame for frame in found.native_stack)


@linux_only  # on Windows, ctypes turns a fault on its own thread into an exception
@pytest.mark.parametrize("call", ["free.fault_overflow()", "serve(free.fault_overflow).join()"])
def test_a_stack_overflow(start, call):
    code, stderr, found = outcome(*start(call))
    assert (code, found.module, len(found.native_stack)) == (-signal.SIGSEGV, LIBRARY, 64)
    assert all("!fault_overflow+" in frame for frame in found.native_stack)
    assert 'File "<string>"' in stderr


def test_threads_that_fault_together_give_one_stack(start):
    code, _, found = outcome(*start("free.on_many_threads(free.fault_illegal)"))
    assert code == ENDINGS["illegal"]
    assert [n for n, frame in enumerate(found.native_stack) if "fault_illegal" in frame] == [0]


def test_installing_again_takes_the_handlers_back(start):
    code = """
    signal.signal(signal.SIGABRT, signal.SIG_DFL)
    for thread in [serve(lambda: [_crash.install(config) for _ in range(50)]) for _ in range(4)]:
        thread.join()
    free.fault_abort()
    """
    code, stderr, found = outcome(*start(code))
    assert (code, found.module) == (ENDINGS["abort"], LIBRARY) and 'File "<string>"' in stderr


@pytest.mark.parametrize("call", ["free.fault_sleep", "holding.fault_sleep", "holding.fault_spin"])
def test_a_hang(start, call):
    worker, collector = start(f"serve({call}).join()")
    thread_id, _ = int(worker.stdout.readline()), worker.stdout.readline()
    found = stuck_at(collector, thread_id)
    assert found.module == LIBRARY
    assert any(f"{LIBRARY}!{call.partition('.')[2]}+" in frame for frame in found.native_stack)
    assert not any(LIBRARY in frame for frame in stuck_at(collector).native_stack)
    worker.kill()
    assert outcome(worker, collector)[2] == Evidence() == collector.while_stuck(thread_id)


@linux_only
def test_a_stopped_worker_says_where_it_is(start):
    worker, collector = start("free.fault_sleep()")
    worker.stdout.readline()
    worker.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED)
    assert stuck_at(collector).module == LIBRARY


@linux_only
def test_a_thread_that_takes_no_signal_gives_its_innermost_frame(start):
    worker, collector = start("free.fault_deaf()")
    worker.stdout.readline()
    (frame,) = until(lambda: collector.while_stuck(0).native_stack)
    assert frame.startswith("libc")


@linux_only
def test_a_collection_that_blocks_does_not_hide_the_crash(start, tmp_path):
    """Naming frames needs the loader's lock, which a library that hangs as it loads never frees."""
    stuck = build(tmp_path / "libstuck.so", "-DSTUCK_LOADING")
    worker, collector = start(f"""
    fault, load = free.fault_illegal, ctypes.CDLL(None).dlopen
    serve(lambda: load({bytes(stuck)!r}, 2))
    input()
    fault()
    """)
    worker.stdout.readline(), worker.stdout.readline()
    print(file=worker.stdin, flush=True)
    code, stderr, _ = outcome(worker, collector)
    assert code == -signal.SIGILL and 'File "<string>"' in stderr


@linux_only
def test_what_the_worker_wrote_is_not_trusted(start):
    code = r"""
    os.write(5, os.urandom(1 << 20) + b"\n#crash\n" + (b"\x1b\xff" * 300 + b"(f+0x1)[0x2]\n") * 99)
    """
    _, _, found = outcome(*start(code))
    assert len(found.native_stack) == 64
    assert all(len(text) <= 400 and text.isprintable() for text in (found.module, *found[1]))


@linux_only
def test_a_descriptor_that_the_application_reused_is_left_alone(start, tmp_path):
    worker, collector = start("free.fault_segv()")
    number = collector.file.fileno()
    (tmp_path / "theirs").write_bytes(b"\n#crash\nsecret(f+0x1)[0x2]\n")
    with open(tmp_path / "theirs") as theirs:
        os.dup2(theirs.fileno(), number)
    assert collector.while_stuck(0) == Evidence() == outcome(worker, collector)[2]
    collector.close(), collector.close()
    os.close(number)


def test_a_clean_exit_leaves_no_evidence(start, tmp_path):
    code, _, found = outcome(*start("pass", str(tmp_path / "dumps")))
    assert (code, found) == (0, Evidence()) and not (tmp_path / "dumps").exists()


def test_a_worker_whose_collector_has_closed_still_dies_of_its_fault(start):
    worker, collector = start("print(flush=True), input(), free.on_thread(free.fault_illegal)")
    worker.stdout.readline()
    collector.close()
    print(file=worker.stdin, flush=True)
    code, _, found = outcome(worker, collector)
    assert (code, found) == (ENDINGS["illegal"], Evidence())


@windows_only
def test_an_exception_that_is_handled_is_not_a_crash(start):
    code = """
    try:
        free.fault_segv()
    except OSError:
        free.on_thread(free.fault_illegal)
    """
    code, _, found = outcome(*start(code))
    assert code == ENDINGS["illegal"] and "!fault_illegal+" in found.native_stack[0]


@windows_only
@pytest.mark.parametrize("fault", ["segv", "abort"])
def test_a_minidump(start, tmp_path, fault):
    folder = tmp_path / "crash dumps" / "déjà"
    code, _, found = outcome(*start(f"free.on_thread(free.fault_{fault})", str(folder)))
    assert (code, [*folder.iterdir()]) == (ENDINGS[fault], [Path(found.minidump)])
    dump = Path(found.minidump).read_bytes()
    assert dump.startswith(b"MDMP") and LIBRARY.encode("utf-16-le") in dump
    count, directory = struct.unpack_from("<II", dump, 8)
    entries = struct.iter_unpack("<III", dump[directory : directory + 12 * count])
    streams = {kind: place for kind, _, place in entries}
    assert 3 in streams  # the threads
    if fault == "segv":
        assert struct.unpack_from("<8xI", dump, streams[6]) == (code,)  # the exception


def test_a_dump_that_cannot_be_written_does_not_hide_the_stack(start, tmp_path):
    (tmp_path / "file").touch()
    code, _, found = outcome(*start("free.on_thread(free.fault_segv)", str(tmp_path / "file")))
    assert (code, found.module, found.minidump) == (ENDINGS["segv"], LIBRARY, None)


def test_only_the_newest_dumps_are_kept(tmp_path):
    old = [f"safeort-20200101-0000{second:02}-00000000.dmp" for second in range(15)]
    for name in (*old, "theirs.dmp", "safeort-kept.dmp"):
        (tmp_path / name).touch()
    new = Path(dumps.save(str(tmp_path), lambda file: file.write(b"MDMP")))
    with pytest.raises(ZeroDivisionError):
        dumps.save(str(tmp_path), lambda file: 1 / 0)
    assert {*os.listdir(tmp_path)} == {new.name, *old[-9:], "theirs.dmp", "safeort-kept.dmp"}


@x86_only
def test_an_overflow_in_onnxruntime(start, tmp_path):
    (tmp_path / "divide.onnx").write_bytes(DIVIDE)
    code = f"""
    import numpy as np, onnxruntime
    path, cpu = {str(tmp_path / "divide.onnx")!r}, ["CPUExecutionProvider"]
    feed = dict(a=np.int32([-(2**31)]), b=np.int32([-1]))
    onnxruntime.InferenceSession(path, providers=cpu).run(None, feed)
    """
    code, stderr, found = outcome(*start(code))
    assert code == ENDINGS["divide"] and 'File "<string>"' in stderr
    assert "onnxruntime" in found.module and found.native_stack[0].startswith(found.module)


def evidence_of(worker, collector, fault, function):
    if fault == "hang":
        return until(lambda: function in str(found := collector.while_stuck(0)) and found)
    code, _, found = outcome(worker, collector)
    assert code == ENDINGS[fault] and function in str(found.native_stack)
    return found


@pytest.fixture(scope="module")
def faulty_drivers(tmp_path_factory):
    if reason := drivers.obstacle():
        pytest.skip(reason)
    return drivers.build(tmp_path_factory.mktemp("drivers"))


@pytest.mark.parametrize("fault", ["segv", "abort", "hang"])
@pytest.mark.parametrize(
    ("device", "module", "frame"),
    [("GPU", "libOpenCL.so.1", "!clGetDeviceIDs+"), ("NPU", "libze_loader.so.1", "libze_loader")],
)
def test_a_faulty_driver_under_openvino(
    start, faulty_drivers, tmp_path, device, module, frame, fault
):
    env = {
        "LD_LIBRARY_PATH": faulty_drivers / device,
        "FAULT": fault,
        "FAULT_LOG": tmp_path / "log",
    }
    worker, collector = start("import openvino; openvino.Core().available_devices", env=env)
    until(env["FAULT_LOG"].exists)
    assert evidence_of(worker, collector, fault, frame).module == module


@pytest.mark.parametrize("fault", ["segv", "abort", "hang"])
def test_a_faulty_driver_under_webgpu(start, gpu, fault):
    gpu.fail(fault)
    code = f"""
    import numpy as np, onnxruntime as ort, onnxruntime_ep_webgpu as webgpu
    ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
    options = ort.SessionOptions()
    found = [device for device in ort.get_ep_devices() if device.ep_name == webgpu.get_ep_name()]
    options.add_provider_for_devices(found[:1], dict())
    ort.InferenceSession({add(1)!r}, options).run(None, dict(x=np.ones(4, "f")))
    """
    worker, collector = start(code)
    until(gpu.struck)
    assert "vulkan" in evidence_of(worker, collector, fault, "!flaky_queue_submit+").module
