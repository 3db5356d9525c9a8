"""With real models and real data, `verify` passes an honest device and catches a wrong one."""

import functools
import importlib

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from piper import PiperVoice
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

from safeort import FallbackWarning, testing

from support import ROOT
from support.models import proto

pytestmark = pytest.mark.timeout(600)
download = functools.cache(hf_hub_download)

TEXTS = [
    "Where is the nearest station?",
    "The committee met on Tuesday, and after three hours it agreed to repair the old bridge "
    "before the winter, although nobody could say where the money would come from.",
]


def minilm(file):
    repository = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(download(repository, "tokenizer.json"))
    tokenizer.enable_padding()
    feeds = []
    for batch in map(tokenizer.encode_batch, (TEXTS[:1], TEXTS)):
        ids, mask = np.array([(each.ids, each.attention_mask) for each in batch]).swapaxes(0, 1)
        feeds.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    return download(repository, f"onnx/{file}.onnx"), feeds


def resnet(dtype):
    """ResNet-18 from its published weights, with each norm folded into its convolution."""
    published = load_file(download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights, steps = {"w": published["fc.weight"], "b": published["fc.bias"]}, []

    def convolve(source, conv, norm, stride=1):
        kernel, name = published[f"{conv}.weight"], conv.replace(".", "_")
        scale = published[f"{norm}.weight"] / np.sqrt(published[f"{norm}.running_var"] + 1e-5)
        weights[f"{name}w"] = kernel * scale[:, None, None, None]
        weights[f"{name}b"] = published[f"{norm}.bias"] - published[f"{norm}.running_mean"] * scale
        settings = f"strides = {[stride] * 2}, pads = {[kernel.shape[2] // 2] * 4}"
        steps.append(f"{name} = Conv <{settings}> ({source}, {name}w, {name}b)")
        return name

    steps.append(f"r = Relu({convolve('x', 'conv1', 'bn1', 2)})")
    steps.append("t0 = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (r)")
    for i in range(8):
        block, skip, stride = f"layer{i // 2 + 1}.{i % 2}", f"t{i}", 1 + (i in (2, 4, 6))
        steps.append(f"r{i} = Relu({convolve(skip, f'{block}.conv1', f'{block}.bn1', stride)})")
        second = convolve(f"r{i}", f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            skip = convolve(skip, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        steps.append(f"s{i} = Add({second}, {skip}) t{i + 1} = Relu(s{i})")
    kind = "float16" if dtype == np.float16 else "float"
    network = proto(
        f"g ({kind}[1, 3, 128, 128] x) => ({kind}[1, 1000] y) {{ {' '.join(steps)}"
        " p = GlobalAveragePool(t8) f = Flatten(p) y = Gemm <transB = 1> (f, w, b) }"
    )
    for name, array in weights.items():
        network.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(dtype), name))
    photo = np.asarray(Image.fromarray(load_sample_images().images[1]).resize((128, 128)))
    pixels = (photo / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return network.SerializeToString(), [{"x": pixels.transpose(2, 0, 1)[None].astype(dtype)}]


@functools.cache
def piper():
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, config = (download("rhasspy/piper-voices", name) for name in (file, f"{file}.json"))
    voice = PiperVoice.load(path, config)
    ids = np.array([voice.phonemes_to_ids(voice.phonemize("Good morning.")[0])])
    scales = np.array([voice.config.noise_scale, 1, voice.config.noise_w_scale], np.float32)
    return path, [{"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}]


@functools.cache
def decoder():
    """SmolLM2's prompt and four more steps, over which its cache grows enough for three checks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        smollm = importlib.import_module("smollm")
    path = smollm.build()
    tokenizer = Tokenizer.from_file(download(smollm.REPOSITORY, "tokenizer.json"))
    raw, ids, feeds = onnxruntime.InferenceSession(path), tokenizer.encode("Once upon").ids, []
    names = [port.name for port in raw.get_inputs()[2:]]
    cache = [np.zeros((1, 3, 0, 64), np.float32)] * len(names)
    for _ in range(5):
        mask = np.ones((1, cache[0].shape[2] + len(ids)), np.int64)
        past = dict(zip(names, cache, strict=True))
        feeds.append({"input_ids": np.array([ids]), "attention_mask": mask, **past})
        logits, *cache = raw.run(None, feeds[-1])
        ids = [logits[0, -1].argmax()]
    return path, feeds


MODELS = {
    "minilm": lambda: minilm("model"),
    "quantised minilm": lambda: minilm("model_quantized"),
    "resnet": lambda: resnet(np.float32),
    "fp16 resnet": lambda: resnet(np.float16),
    "decoder": decoder,
}


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    return MODELS[request.param]()


@pytest.fixture(params=["webgpu", "openvino:CPU"])
def honest(request, gpu):
    return request.param


@pytest.mark.filterwarnings("error:.*can't be checked in full")
def test_an_honest_device_passes(case, honest, isolate):
    source, feeds = case
    session = isolate(source, device=honest, verify=True)
    for feed in feeds:
        session.run(None, feed)
    (report,) = session.devices()
    assert (report.name, report.status, report.reason) == (honest, "usable", "")
    assert report.difference is not None


def test_a_wrong_device_is_caught(case, make):
    source, feeds = case
    with testing.fake_device("cuda", wrong=True), pytest.warns(FallbackWarning, match="differs"):
        session = make(source, device=["cuda", "cpu"], verify=True, warmup=feeds[0])
    assert [report.status for report in session.devices()] == ["wrong", "usable"]


def test_piper_is_random_so_it_is_served_with_a_warning(honest, isolate):
    source, (feed,) = piper()
    with pytest.warns(UserWarning, match="'output' is random"):
        session = isolate(source, device=honest, verify=True)
    assert np.abs(session.run(None, feed)[0]).max() > 0.01
    (report,) = session.devices()
    assert (report.name, report.status) == (honest, "usable") and "random" in report.reason


def halved(path):
    """The decoder in float16, with its norms written as plain operators."""
    network, nodes = onnx.load(path), []
    graph = network.graph
    for port in (*graph.input[2:], *graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for weight in graph.initializer:
        if (array := onnx.numpy_helper.to_array(weight)).dtype == np.float32:
            weight.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float16), weight.name))
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "rows"))
    graph.initializer.append(onnx.numpy_helper.from_array(np.float16(1e-5), "tiny"))
    for node in graph.node:
        if node.op_type == "SimplifiedLayerNormalization":
            (x, scale), (y,) = node.input, node.output
            nodes += proto(f"""g () => () {{
                {y}_square = Mul({x}, {x}) {y}_mean = ReduceMean({y}_square, rows)
                {y}_sum = Add({y}_mean, tiny) {y}_root = Sqrt({y}_sum)
                {y}_unit = Div({x}, {y}_root) {y} = Mul({y}_unit, {scale}) }}""").graph.node
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    return network.SerializeToString()


def test_webgpu_is_caught_overflowing_in_an_fp16_decoder(gpu, isolate):
    path, (prompt, *_) = decoder()
    feed = {k: v.astype(np.float16) if v.dtype == np.float32 else v for k, v in prompt.items()}
    session = isolate(halved(path), device=["webgpu", "cpu"], verify=True)
    with pytest.warns(FallbackWarning, match="the output"):
        (logits,) = session.run(["logits"], feed)
    assert session.device == "cpu" and logits.any()
