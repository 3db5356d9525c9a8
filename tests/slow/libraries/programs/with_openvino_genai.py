"""Callbacks from the library's own thread that call back in, enums, and `openvino.Tensor`."""

import sys
from pathlib import Path

import openvino_genai as genai

pipe = genai.LLMPipeline(Path(sys.argv[1]), "CPU")
tokenizer = pipe.get_tokenizer()
config = genai.GenerationConfig()
config.max_new_tokens = 8
config.stop_strings = {"never"}
history = genai.ChatHistory()
history.append({"role": "user", "content": "Name one colour."})
heard = []


def listen(piece):
    heard.append((piece, tokenizer.encode(piece).input_ids.data.tolist()))
    return genai.StreamingStatus.RUNNING


def stop_at_once(piece):
    heard.append(piece)
    return genai.StreamingStatus.STOP


result = pipe.generate(history, config, listen)
print(result.texts, str(result), heard, result.perf_metrics.get_ttft().mean > 0)
print(len(history), history.get_messages(), config.stop_strings, genai.StreamingStatus.STOP)
heard.clear()
pipe.generate("Count to ten.", streamer=stop_at_once, max_new_tokens=8)
encoded = tokenizer.encode("Once upon a")
print(heard, encoded.input_ids.shape, pipe.generate(encoded, config).tokens)
print(pipe.generate(encoded.input_ids, config).tokens, tokenizer.decode(encoded.input_ids))
