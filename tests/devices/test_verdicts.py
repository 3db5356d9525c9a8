"""What a probe asks, and how long its answer is believed."""

import json
import os
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from safeort._devices import known_answer, names, probe, verdicts
from safeort._devices.verdicts import Verdict
from safeort._model.recipe import Target
from safeort._model.settings import Settings


@pytest.fixture
def probed(probes):
    """Whether a question about a device needs a probe."""

    def probed(entries=None, timeout=None, target=names.OPENVINO_CPU):
        before = len(probes)
        probe.judge(target, Settings({}, entries or {}), timeout)
        return len(probes) > before

    return probed


def test_a_device_that_returns_wrong_numbers_is_unusable(cache, monkeypatch):
    assert known_answer.mistake([known_answer.ANSWER * np.nan])
    assert known_answer.mistake([np.zeros_like(known_answer.ANSWER)])
    assert known_answer.mistake([known_answer.ANSWER.astype(np.float16)]) is None
    monkeypatch.setattr(known_answer, "FEED", {"x": known_answer.FEED["x"] + 1})
    verdict = probe.judge(names.CPU, Settings(), None)
    assert verdict.status == "wrong" and "wrong numbers" in verdict.reason


def test_the_probes_usual_model_needs_no_cudnn():
    nodes = onnx.load_from_string(known_answer.model()).graph.node
    assert {node.op_type for node in nodes} == {"Gemm", "Relu", "MatMul"}


def test_verdicts_are_cached_until_something_changes(cache, probed, monkeypatch):
    assert probed() and not probed()
    (file,) = cache.iterdir()
    record = json.loads(file.read_text())
    for spoiled in (record | {"version": 2}, record | {"time": time.time() - 8 * 86400}, [], None):
        file.write_text(json.dumps(spoiled) if spoiled is not None else "\0{")
        assert probed() and not probed()
    assert probed({"openvino.PERF_COUNT": "YES"}) and not probed({"openvino.CACHE_DIR": "x"})
    monkeypatch.setenv("OCL_ICD_VENDORS", "elsewhere")
    assert probed()
    monkeypatch.setenv("SAFEORT_CACHE_DIR", str(file / "not a folder"))
    assert probed() and not probed()


def test_a_bad_verdict_ends_when_a_library_may_have_come(probes, probed, monkeypatch, tmp_path):
    probes.verdict = Verdict("absent")
    assert probed() and not probed()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert probed() and not probed()
    (tmp_path / "nvidia/cublas/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cublas/lib/libcublas.so.12").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert probed() and not probed()


def test_a_short_timeout_does_not_condemn_a_device_for_a_longer_one(probes, probed):
    probes.verdict = Verdict("hung", waited=2.0)
    assert probed(timeout=2) and not probed(timeout=2) and probed(timeout=3)


def test_a_provider_that_compiles_gets_minutes(probes, probed):
    for name in ("tensorrt", "cuda:0"):
        probed(target=names.targets(name, {})[0])
    assert [question.timeout for question in probes] == [600, 30]


def test_options_reach_the_probe_unless_they_belong_to_the_callers_model(probes, probed):
    kept = ("device_id", "backend_path", "preferredLayout", "storageBufferCacheMode")
    dropped = ("trt_engine_cache_path", "user_compute_stream", "enableGraphCapture")
    options = dict.fromkeys(kept + dropped, "1")
    probed(target=Target("any", "onnxruntime", (("AnyExecutionProvider", options),)))
    probed(target=Target("any", "onnxruntime", calls=(("add_provider", ("Any", options)),)))
    assert tuple(probes[0].target.providers[0][1]) == tuple(probes[1].target.calls[0][1][1]) == kept


def test_a_verdict_of_version_1_still_opens():
    record = json.loads((Path(__file__).parents[1] / "data/verdict-v1.json").read_text())
    verdict = verdicts.parse(json.dumps(record | {"time": time.time()}))
    assert verdict[:2] == ("crashed", "the probe crashed during load with SIGSEGV")
