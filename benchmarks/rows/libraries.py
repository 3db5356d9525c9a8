"""A library that embeds a runtime, imported in a pool."""

import collections
import functools
import importlib
import json
import shutil
import subprocess
from multiprocessing.managers import BaseManager
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import safeort

import harness
import smollm
from measure import Contender, Turns
from rows import row

TOKENS = 32
RPYC_SERVER = """
import rpyc
server = rpyc.OneShotServer(rpyc.ClassicService, socket_path=__import__("sys").argv[1])
server._listen()
print(flush=True)
server.start()
"""


class Manager(BaseManager):
    pass


Manager.register("deque", collections.deque)


def in_a_pool(stack, name):
    return stack.enter_context(safeort.WorkerPool()).import_module(name, timeout=120)


def through_rpyc(stack):
    """On a Unix socket, which is its quickest way between two processes."""
    from rpyc.utils.classic import unix_connect

    path = harness.folder() / "rpyc"
    command = harness.python(RPYC_SERVER, path)
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(path.unlink)
    server.stdout.readline()
    return stack.enter_context(unix_connect(str(path))).modules.collections


@row("library-call", 8)
def small_call(budget):
    def counting(module):
        count = module.deque((1, 2, 1)).count  # looked up once, which saves RPyC a round trip
        return Contender(lambda: count(1), after=lambda: [np.array(count(1))])

    openers = {
        "Raw": lambda stack: counting(collections),
        "Isolated": lambda stack: counting(in_a_pool(stack, "collections")),
        "multiprocessing.managers": lambda stack: counting(stack.enter_context(Manager())),
        "RPyC": lambda stack: counting(through_rpyc(stack)),
    }
    budget.compare("A small call to an object in another process", openers)


@functools.cache
def genai_folder():
    """SmolLM2, with the files that onnxruntime-genai wants beside it."""
    model = Path(smollm.build())
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(hf_hub_download(smollm.REPOSITORY, name), model.with_name(name))
    decoder = {"filename": model.name, "hidden_size": 576, "head_size": 64, "num_hidden_layers": 30}
    decoder |= {"num_attention_heads": 9, "num_key_value_heads": 3}
    facts = {"type": "llama", "vocab_size": 49152, "context_length": 8192, "decoder": decoder}
    facts |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    model.with_name("genai_config.json").write_text(json.dumps({"model": facts}))
    return str(model.parent)


@row("library-generation", 90)
def generation(budget):
    def generating(og):
        model = og.Model(genai_folder())
        tokenizer = og.Tokenizer(model)

        def generate():
            prompt, stream = tokenizer.encode("Once upon a time"), tokenizer.create_stream()
            params, text = og.GeneratorParams(model), ""
            params.set_search_options(min_length=TOKENS, max_length=TOKENS, do_sample=False)
            generator = og.Generator(model, params)
            generator.append_tokens(prompt)
            while not generator.is_done():
                generator.generate_next_token()
                text += stream.decode(generator.get_next_tokens()[0])
            return [np.array([text])]

        return Contender(generate)

    openers = {
        "Raw": lambda stack: generating(importlib.import_module("onnxruntime_genai")),
        "Isolated": lambda stack: generating(in_a_pool(stack, "onnxruntime_genai")),
    }
    title = f"SmolLM2-135M on onnxruntime-genai, a text of {TOKENS} tokens"
    budget.compare(title, openers, Turns(calls=1), tries=9)
