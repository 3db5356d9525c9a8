"""Objects that are made from other objects, and four small calls for each token."""

import json
import sys

import numpy as np
import onnxruntime_genai as og

config = og.Config(sys.argv[1])
config.clear_providers()
model = og.Model(config)
tokenizer = og.Tokenizer(model)
stream = tokenizer.create_stream()
params = og.GeneratorParams(model)
params.set_search_options(max_length=56, do_sample=False)
generator = og.Generator(model, params)
question = json.dumps([{"role": "user", "content": "Name one colour."}])
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)
generator.append_tokens(tokenizer.encode(prompt))
text = ""
while not generator.is_done():
    generator.generate_next_token()
    text += stream.decode(generator.get_next_tokens()[0])
logits = generator.get_logits()
print(repr(text), model.type, generator.get_sequence(0), logits.shape, logits.sum())
array = np.arange(6, dtype=np.float32).reshape(2, 3)
tensor = og.Tensor(array)  # which keeps only the array's address
print(tokenizer.encode_batch(["a", "b c"]).as_numpy(), tensor.shape(), tensor.as_numpy())
for mistake in lambda: og.Model("no such folder"), lambda: tokenizer.encode(1):
    try:
        mistake()
    except (RuntimeError, TypeError) as error:
        print(type(error).__name__, str(error)[:40])
