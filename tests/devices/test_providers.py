"""Providers whose hardware we lack. The CPU stands in, and behaves as their source does."""

import os
import pickle
import re
import types
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_inference_collection as wrappers
from onnxruntime.capi import onnxruntime_pybind11_state as native

import safeort
from safeort import FallbackWarning, InferenceError, UnsupportedError
from safeort._devices import crash_memory, hardware, known_answer, names, probe
from safeort._model.providers import TRAITS
from safeort._model.recipe import Target
from safeort._model.settings import Settings
from safeort._runtimes.onnxruntime import providers
from safeort._runtimes.serialized import Device
from safeort._system import libraries
from safeort._workers.host import leftovers
from safeort._workers.host.backend import IsolatedBackend

from support import kill, until
from support.models import FEED, add

TENSORRT, CUDA, COREML, CPU = (TRAITS[name].name for name in ("tensorrt", "cuda", "coreml", "cpu"))
RAW_SESSION = onnxruntime.InferenceSession


@pytest.fixture
def vendor(monkeypatch, probes):
    """Gives this process the three providers. Has the `loads`, and an `error` for runs to raise."""
    state = types.SimpleNamespace(loads=[], engines={}, error=None)

    class Session(RAW_SESSION):
        def __init__(self, source, options, chosen, **keywords):
            self.chosen = dict(chosen)
            state.loads.append(self.chosen)
            given = self.chosen.get(TENSORRT)
            by_variable = given == {} and "ORT_TENSORRT_ENGINE_CACHE_ENABLE" in os.environ
            if by_variable or (given and given.get("trt_engine_cache_enable") == "True"):
                is_path = isinstance(source, str)
                key = given.get("trt_engine_cache_prefix"), is_path and Path(source).name
                content = Path(source).read_bytes() if is_path else source
                source = state.engines.setdefault(key, content)
            super().__init__(source, options, [CPU], **keywords)
            self.native, self._sess = self._sess, None

        def get_providers(self):
            return list(self.chosen)

        def get_provider_options(self):
            return self.chosen

        def run(self, *arguments):
            if state.error:
                raise state.error
            return self.native.run(*arguments)

    # safeort passes on an error from the caller's own code, which it knows by the module's name.
    monkeypatch.setitem(globals(), "__name__", "onnxruntime")
    monkeypatch.setattr(names, "wrong_system", lambda name: None)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, COREML, CPU]
    )
    monkeypatch.setattr(wrappers, "InferenceSession", Session)
    monkeypatch.setattr(Device, "used", Device.used)
    return state


def answer(session):
    return session.run(None, FEED)[0][0]


@pytest.mark.parametrize("form", ["path", "bytes", "in place"])
@pytest.mark.parametrize("cache_by", ["option", "prefix", "variable"])
def test_tensorrt_never_serves_the_engine_of_other_weights(
    vendor, make, tmp_path, monkeypatch, cache_by, form
):
    def source(k):
        (tmp_path / "model.onnx").write_bytes(add(k))
        return add(k) if form == "bytes" else tmp_path / "model.onnx"

    options = {"trt_engine_cache_enable": True}
    if cache_by == "prefix":
        options["trt_engine_cache_prefix"] = "mine"
    elif cache_by == "variable":
        options = {}
        monkeypatch.setenv("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "1")
    session = make(source(1), providers=[(TENSORRT, options)], copy_model=form != "in place")
    session.swap(source(2))
    assert answer(session) == 2
    again = make(source(1), providers=[(TENSORRT, session.get_provider_options()[TENSORRT])])
    assert answer(again) == 1 and len(vendor.engines) == 2 + (form == "in place")
    assert all(prefix.startswith("mine_") for prefix, _ in vendor.engines if cache_by == "prefix")


def test_weights_in_the_options_count_for_tensorrts_cache(vendor, make):
    for k in (1, 2, 1):
        with safeort.SessionOptions() as options:
            options.add_initializer("k", np.full(1, k, np.float32))
            make(add(0), options, providers=[(TENSORRT, {"trt_engine_cache_enable": True})])
    assert len(vendor.engines) == 2


@pytest.mark.parametrize("raised", [native.Fail, native.EPFail], ids=["built in", "plugin"])
def test_a_request_outside_tensorrts_profile_costs_no_device(vendor, make, raised):
    session = make(add(1), device=["tensorrt", "cpu"])
    vendor.error = raised(
        "TensorRT EP failed to call nvinfer1::IExecutionContext::setInputShape() for input 'x'"
    )
    for _ in range(5):
        with pytest.raises(InferenceError, match="profile"):
            answer(session)
    vendor.error = None
    assert (answer(session), session.device, len(vendor.loads)) == (1, "tensorrt", 1)


def test_core_ml_by_name_computes_at_full_precision(vendor, make):
    make(add(1), device="coreml"), make(add(1), providers=[COREML])
    assert [load[COREML] for load in vendor.loads] == [{"ModelFormat": "MLProgram"}, {}]
    assert names.targets("coreml", {})[0] in names.targets("auto", {})


def test_what_core_ml_leaves_in_a_killed_worker_is_removed(make, tmp_path, monkeypatch):
    monkeypatch.setattr(leftovers, "_PATTERNS", [TRAITS["coreml"].leftovers])
    with safeort.WorkerPool(variables={"TMPDIR": str(tmp_path)}) as pool:
        (pid,) = make(add(1), isolated=pool).worker_pids
        stem = "onnxruntime-72B02264-8413-46DF-8067-45E9808043DF-{}-000199F2EF486AAE.model"
        (tmp_path / f"{stem.format(pid)}.mlmodelc/weights").mkdir(parents=True)
        (tmp_path / f"{stem.format(pid)}.mlmodel").touch()
        theirs = tmp_path / f"{stem.format(pid + 1).replace('8413', str(pid))}.mlmodel"
        theirs.touch()
        kill(pid)
        until(lambda: [*tmp_path.glob("onnxruntime-*")] == [theirs])


# Options that are addresses.

STREAM = [(CUDA, {"user_compute_stream": "140737488355328"}), CPU]


@pytest.fixture
def sent(monkeypatch):
    """The devices that a worker has been asked to load a model on."""
    found, load = [], IsolatedBackend._load

    def note(self, *arguments):
        found.append(self._target.name)
        load(self, *arguments)

    monkeypatch.setattr(IsolatedBackend, "_load", note)
    return found


@pytest.mark.parametrize("way", ["providers", "add_provider", "entry"])
def test_an_address_is_refused_by_a_session_that_asks_for_a_worker(vendor, make, sent, way):
    with safeort.SessionOptions() as options, safeort.WorkerPool() as pool:
        if way == "add_provider":
            options.add_provider(CUDA, {"gpu_external_alloc": "4096"})
        elif way == "entry":
            options.add_session_config_entry("ep.webgpuexecutionprovider.webgpuDevice", "4096")
        listed = STREAM if way == "providers" else None
        for isolated in (True, pool):
            with pytest.raises(UnsupportedError, match=r"is an address.*in-process"):
                make(add(1), options, providers=listed, isolated=isolated)
    assert not sent


def test_an_address_reaches_this_process_and_no_other(vendor, make, probes):
    session = make(add(1), providers=STREAM, isolated="auto")
    assert answer(session) == 1 and vendor.loads[0][CUDA] == STREAM[0][1]
    with pytest.raises(UnsupportedError, match="user_compute_stream"):
        pickle.dumps(session)
    every = dict.fromkeys((key for row in TRAITS.values() for key in row.addresses), "4096")
    entries = {f"ep.any.{key}": value for key, value in every.items()}
    probe.judge(Target("any", "onnxruntime", ((CUDA, every),)), Settings({}, entries), None)
    assert len(probes) == 2 and not re.search("4096|140737", str([each.key for each in probes]))


def test_a_null_address_is_none(make):
    """`get_provider_options` gives these, and programs pass its result on."""
    nulls = {"user_compute_stream": "0", "gpu_external_alloc": "0", "gpu_external_free": "0x0"}
    assert answer(make(add(1), providers=[(CPU, nulls)], isolated=True)) == 1


@pytest.mark.parametrize("why", ["an earlier crash", "a fork"])
def test_a_device_with_an_address_is_skipped_if_it_needs_a_worker(
    vendor, make, sent, monkeypatch, why
):
    if why == "a fork":
        monkeypatch.setattr(Device, "forked", True)
    else:
        monkeypatch.setattr(crash_memory, "needs_worker", lambda *_: True)
    with pytest.warns(FallbackWarning, match="is an address"):
        session = make(add(1), providers=STREAM, isolated="auto")
    assert (answer(session), session.device) == (1, "cpu") and "cuda:0" not in sent


def test_a_device_with_an_address_is_tried_only_on_the_cpu(vendor, make, sent):
    session = make(add(1), providers=STREAM[:1], enable_fallback=False)
    vendor.error = native.Fail("the driver is out of sorts")
    with warnings.catch_warnings(action="ignore"), pytest.raises(InferenceError):
        answer(session)
    vendor.error = None
    assert (answer(session), session.device, session.worker_pids) == (1, "cuda:0", ())
    assert set(sent) == {"cpu"}


# CUDA's probe.


@pytest.mark.parametrize("cudnn", [False, True])
def test_cudas_probe_convolves_where_there_is_cudnn(probes, cudnn):
    class Worker:
        def ask(self, function):
            return function is libraries.has_cudnn and cudnn

        def load(self, recipe):
            self.model = recipe.snapshot.model.read()

        def run(self, feed):
            return RAW_SESSION(self.model, providers=[CPU]).run(None, feed)

    for name in ("cuda:0", "webgpu"):
        probe.judge(names.targets(name, {})[0], Settings(), None)
        assert probes[-1].trial(worker := Worker()).usable
        assert worker.model == known_answer.model(conv=cudnn and name == "cuda:0")
    assert b"Conv" in known_answer.model(conv=True)


# Plugins in "auto".


def test_auto_tries_installed_plugins_just_before_the_cpu(monkeypatch):
    def choices(*installed):
        monkeypatch.setattr(names, "plugins", lambda: sorted(installed))
        return [target.name for target in names.targets("auto", {})]

    assert choices("qnn", "webgpu", "other") == [*choices()[:-1], "webgpu", "qnn", "cpu"]


def test_auto_takes_a_plugin_that_has_hardware(gpu, make, monkeypatch):
    monkeypatch.setitem(names._CHOICES, "auto", ("cpu",))
    monkeypatch.setattr(probe, "_try", lambda *_: probe.Verdict("usable"))
    monkeypatch.setattr(providers, "kind_of", lambda device: "GPU")
    session = make(add(1), device="auto")
    assert (session.device, answer(session)) == ("webgpu", 1)


def test_auto_takes_no_software_for_a_gpu(gpu, make, isolated, monkeypatch):
    monkeypatch.setitem(names._CHOICES, "auto", ("cpu",))
    assert make(add(1), device="auto", isolated=isolated).device == "cpu"
    assert make(add(1), device="webgpu", isolated=isolated).device == "webgpu"


def test_nor_where_a_virtual_machines_display_passes_for_one(gpu, monkeypatch):
    monkeypatch.setattr(providers, "kind_of", lambda device: "GPU")
    (automatic,) = [target for target in names.targets("auto", {}) if target.name == "webgpu"]
    assert "emulated" in hardware.describe(automatic)[0]
    assert hardware.describe(names.targets("webgpu", {})[0])[0] == ""
