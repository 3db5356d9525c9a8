"""Settings that are assigned through their parents, and arrays that are given to a callback."""

import hashlib
import sys

import numpy as np
import sherpa_onnx as so

config = so.OfflineTtsConfig(model=so.OfflineTtsModelConfig(), max_num_sentences=1)
config.model.vits.model = f"{sys.argv[1]}/voice.onnx"
config.model.vits.tokens = f"{sys.argv[1]}/tokens.txt"
config.model.vits.noise_scale = config.model.vits.noise_scale_w = 0
speaker, wanted = so.OfflineTts(config), so.GenerationConfig()
sentences = "\u0261\u028ad m\u0254\u0279n\u026a\u014b.", "h\u0259lo\u028a."
wanted.phoneme_codepoints = [list(map(ord, sentence)) for sentence in sentences]


def listen(samples, progress):
    print(samples.dtype, hashlib.sha256(samples).hexdigest(), progress, speaker.sample_rate)
    return 1


audio = speaker.generate("Good morning. Hello.", wanted, callback=listen)
assert len(audio.samples) > 10_000
print(type(audio.samples), hashlib.sha256(np.array(audio.samples)).hexdigest())
