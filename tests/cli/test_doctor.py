"""`safeort doctor MODEL`."""

import json

import numpy as np
import pytest

from safeort import testing
from safeort._base import vendors
from safeort._cli import divergence, main

from support import script, wrong_models
from support.models import FEED, add, model, save_external, save_ir

# Only the second node is wrong on OpenVINO, whose integers have 32 bits.
HASH = model("""g (int64[N] x) => (int64[N] y) <int64[1] a = {1000003}, int64[1] p = {50021}> {
    n = Abs(x) [spread] m = Mul(n, a) y = Mod(m, p)}""")


@pytest.fixture
def doctor(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAFEORT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("warnings.showwarning", None)
    (tmp_path / "hash.onnx").write_bytes(HASH)
    (tmp_path / "add.onnx").write_bytes(add(1))
    np.save("large.npy", [17, 29000, 4111])
    np.save("small.npy", [1, 2, 3])
    return lambda line: (main(["doctor", *line.split()]), *capsys.readouterr())


def test_the_only_device_is_wrong_and_the_node_is_named(doctor):
    code, out, _ = doctor("hash.onnx --device openvino:CPU --input x=large.npy --json")
    report = json.loads(out)
    wrong, cpu = report["devices"]
    assert (code, report["version"], report["chosen"]) == (1, 1, "cpu")
    assert (wrong["status"], cpu["status"], cpu["first_difference"]) == ("wrong", "usable", None)
    assert wrong["difference"] > 0 and cpu["latency"] > 0
    found = wrong["first_difference"]
    assert (found["node"], found["operator"], found["output"]) == ("spread", "Mul", "m")


@pytest.mark.slow
def test_each_feed_is_checked_and_a_wrong_verdict_stands_until_a_refresh(doctor):
    line = "hash.onnx --device openvino:CPU --input x="
    assert doctor(line + "small.npy")[0] == 0
    assert doctor(line + "large.npy")[0] == 1
    code, out, _ = doctor(line + "small.npy")
    words = " ".join(out.split())
    assert code == 1 and "when it was last checked" in words and "No node differs" in words
    assert doctor(line + "small.npy --refresh")[0] == 0


def test_the_table_and_what_it_says_without_onnx(doctor, monkeypatch):
    installed = vendors.installed
    monkeypatch.setattr(vendors, "installed", lambda name: name != "onnx" and installed(name))
    with testing.fake_device("cuda", wrong=True), testing.broken_device("webgpu"):
        code, out, err = doctor("add.onnx --device webgpu,cuda --shape x=8")
    rows = [line.split()[:2] for line in out.splitlines()[3:6]]
    assert code == 1 and rows == [["webgpu", "crashed"], ["cuda:0", "wrong"], ["cpu", "usable"]]
    assert 'pip install "safeort[doctor]"' in " ".join(out.split()) and "made up" in err


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [("--device cpu", 2, "need a MODEL"), ("absent.onnx", 1, "does not exist")],
)
def test_mistakes(doctor, line, code, words):
    result = doctor(line)
    assert result[0] == code and words in result[2]


@pytest.mark.slow
def test_other_kinds_of_model_file(doctor, tmp_path):
    save_ir(tmp_path / "m.xml", 1)
    save_external(tmp_path / "m.onnx", 1)
    code, out, _ = doctor("m.xml --json")
    assert code == 0 and json.loads(out)["chosen"] == "openvino:CPU"
    assert "only in a .onnx file" in divergence.search("m.xml", "openvino:CPU", FEED, 60).reason
    with testing.fake_device("cuda", wrong=True):
        _, out, _ = doctor("m.onnx --device cuda --json")
    assert json.loads(out)["devices"][0]["first_difference"]["operator"]


@pytest.mark.slow
def test_every_device_is_tried_and_no_driver_is_loaded_here(gpu, tmp_path):
    source, feed = wrong_models.ON_WEBGPU["a square overflows float16, so one row is zero"]
    (tmp_path / "m.onnx").write_bytes(source)
    np.save(tmp_path / "x.npy", feed["x"])
    done = script(
        """
        import pathlib, sys
        from safeort._cli import main
        code = main(["doctor", "m.onnx", "--input", "x=x.npy", "--json"])
        assert "vulkan" not in pathlib.Path("/proc/self/maps").read_text()
        assert not {"onnxruntime", "openvino"} & sys.modules.keys()
        sys.exit(code)
        """,
        prelude=False,
        cwd=tmp_path,
        expect=1,
    )
    devices = {each["name"]: each for each in json.loads(done.stdout)["devices"]}
    assert devices["cpu"]["latency"] and devices["openvino:CPU"]["latency"]
    assert devices["webgpu"]["first_difference"]["operator"] in ("Mul", "ReduceMean")


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "status"), [("segv", "crashed"), ("hang", "hung")])
def test_a_driver_that_fails_on_the_model_is_reported(doctor, gpu, fault, status):
    assert doctor("add.onnx --device webgpu")[0] == 0  # and so its probe has passed
    gpu.fail(fault)
    code, out, _ = doctor("add.onnx --device webgpu --timeout 8 --json")
    assert code == 1 and [each["status"] for each in json.loads(out)["devices"]] == [
        status,
        "usable",
    ]
