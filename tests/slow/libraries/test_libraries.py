"""Libraries that embed a runtime print the same through `WorkerPool.import_module` as raw."""

import functools
import importlib.util
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from support import ROOT, linux_only, python, script

pytestmark = [
    pytest.mark.skipif(
        not importlib.util.find_spec("sherpa_onnx"), reason="needs its requirements"
    ),
    pytest.mark.timeout(600),
]

PROGRAMS = Path(__file__).with_name("programs")
NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def export(library, folder):
    import onnx
    from huggingface_hub import hf_hub_download, snapshot_download

    if library == "sherpa_onnx":
        name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        voice = onnx.load(hf_hub_download("rhasspy/piper-voices", name))
        about = json.loads(
            Path(hf_hub_download("rhasspy/piper-voices", f"{name}.json")).read_bytes()
        )
        facts = {"model_type": "vits", "comment": "piper", "language": "English", "voice": "en-us"}
        facts |= {"has_espeak": "1", "n_speakers": "1", "sample_rate": "22050"}
        onnx.helper.set_model_props(voice, facts)
        onnx.save(voice, folder / "voice.onnx")
        tokens = (f"{k} {v[0]}\n" for k, v in about["phoneme_id_map"].items() if len(k) == 1)
        (folder / "tokens.txt").write_text("".join(tokens), "utf-8")
        return
    files = ["*.json", "merges.txt", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    if library == "onnxruntime_genai":
        command = ["onnxruntime_genai.models.builder", "-i", source, "-o", folder, "-e", "cpu"]
        command += ["-p", "int4", "--extra_options", "hf_token=false"]
    else:
        command = ["optimum.commands.optimum_cli", "export", "openvino", "-m", source, folder]
        command += ["--task", "text-generation-with-past", "--weight-format", "fp16"]
    done = python("-m", *command, env=NO_TELEMETRY, cwd=folder.parent, timeout=400)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    @functools.cache
    def model_for(library):
        export(library, folder := tmp_path_factory.mktemp(library))
        return folder

    return model_for


def protected(library):
    """Its program, with the one line changed."""
    source, changes = re.subn(
        rf"^import {library} as (\w+)$",
        rf"import safeort; \1 = safeort.WorkerPool().import_module('{library}', timeout=200)",
        (PROGRAMS / f"with_{library}.py").read_text("utf-8"),
        flags=re.M,
    )
    assert changes == 1
    return f"{source}assert '{library}' not in sys.modules\n"


@pytest.mark.parametrize("library", ["onnxruntime_genai", "openvino_genai", "sherpa_onnx"])
def test_the_same_output(library, model_for):
    folder = model_for(library)
    raw = python("-m", "safeort", "exec", PROGRAMS / f"with_{library}.py", folder, timeout=200)
    assert raw.returncode == 0 and raw.stdout, raw.stderr
    assert raw.stderr.count(f"import_module('{library}')") == 1
    done = python("-c", protected(library), folder, timeout=200)
    assert (done.returncode, done.stdout) == (0, raw.stdout), done.stderr


def test_the_guide_runs_as_written(model_for, tmp_path):
    guide = (ROOT / "docs/libraries.md").read_text("utf-8")
    (tmp_path / "my-model").symlink_to(model_for("onnxruntime_genai"))
    code = re.search(r"^```py\n(.*?)^```", guide, re.M | re.S)[1]
    assert len(script(code, prelude=False, cwd=tmp_path).stdout.split()) > 5


ON_WEBGPU = """
import onnxruntime_ep_webgpu as plugin
from support import gpu

def start(provider):
    config = og.Config(FOLDER)
    config.clear_providers()
    if provider:
        og.register_execution_provider_library("WebGpuExecutionProvider", plugin.get_library_path())
        config.append_provider(provider)
    model = og.Model(config)
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=8, do_sample=False)
    generator = og.Generator(model, params)
    generator.append_tokens(og.Tokenizer(model).encode("Once upon a"))
    generator.generate_next_token()
    return generator

generator = start("webgpu")
token = generator.get_next_tokens()[0]
gpu.fail("segv")
try:
    generator.generate_next_token()
except safeort.WorkerCrashedError as error:
    assert error.reason == "SIGSEGV" and any("webgpu" in frame for frame in error.native_stack)
else:
    raise AssertionError("the driver didn't crash")
with pytest.raises(safeort.StaleHandleError):
    generator.is_done()
assert start(None).get_next_tokens()[0] == token
"""


def test_onnxruntime_genai_survives_the_drivers_crash(gpu, model_for):
    folder = str(model_for("onnxruntime_genai"))
    script(f"import onnxruntime_genai as og{ON_WEBGPU}", FOLDER=folder, expect=-11)
    gpu.mend()
    script(
        f"og = safeort.WorkerPool().import_module('onnxruntime_genai'){ON_WEBGPU}", FOLDER=folder
    )


@linux_only
def test_a_pyinstaller_build_that_names_the_library(model_for, tmp_path):
    (tmp_path / "app.py").write_text(protected("sherpa_onnx"))
    unused = [f"--exclude-module={name}" for name in ("openvino", "onnxruntime", "torch")]
    hooks = f"--additional-hooks-dir={ROOT / 'safeort/_pyinstaller'}"
    options = ["--collect-all", "sherpa_onnx", hooks, *unused]
    built = python("-m", "PyInstaller", *options, "app.py", cwd=tmp_path, timeout=400)
    assert built.returncode == 0, built.stderr
    command = [tmp_path / "dist/app/app", model_for("sherpa_onnx")]
    done = subprocess.run(command, env={"PATH": os.devnull}, capture_output=True, timeout=200)
    assert done.returncode == 0 and b"float32" in done.stdout, done.stderr
