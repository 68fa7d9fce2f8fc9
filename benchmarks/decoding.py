"""The rows for decoding with SmolLM2-135M, as `examples/chat.py` writes it, beside llama.cpp on the same weights.

Run by itself, this prints what each format of the weights costs in perplexity. The peer needs
`pip install gguf llama-cpp-python`, which builds it for this processor: a build without AVX is no fair peer.
"""

import functools
import logging
import math
import os
import runpy
import statistics
import tempfile
from pathlib import Path

from rows import Row
from timing import seconds
from workers import Worker, race, speed_up
from workloads import data

# The format of the weights, and how many tokens precede those that are timed.
CASES = {
    "decode-float32": ("float32", 128),
    "decode-bfloat16": ("bfloat16", 128),
    "decode-int8": ("int8", 128),
    "decode-long": ("float32", 2048),
}
TOKENS, ROUNDS, WINDOW, WINDOWS = 32, 3, 512, 8
# What llama.cpp calls the model's parts and the formats.
PARTS = {"query": "attn_q", "key": "attn_k", "value": "attn_v", "mix": "attn_output", "attention_norm": "attn_norm"}
PARTS |= {"gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down", "mlp_norm": "ffn_norm"}
PARTS |= {"layers": "blk", "token": "token_embd", "norm": "output_norm"}
FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}


def load(weights, room):
    """The example's chat."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "chat.py"))
    return example["Chat"](*example["load"](example["MODEL"], weights, room))


class Ours:
    """Compiled Pliant."""

    def __init__(self, weights, context):
        import pliant

        self.chat, self.context = load(weights, context + TOKENS), context
        self.token = self.chat.read(pliant.arange(context), 0)
        self.timed_pass()

    def timed_pass(self):
        """The mean seconds of a token."""
        places = range(self.context, self.context + TOKENS)
        return seconds(lambda: [self.chat.read_one(self.token, place) for place in places]) / TOKENS

    def bytes_read(self):
        """What a token needs of the weights and of the cache."""
        model = self.chat.model
        return sum(x.nbytes for x in (*model.parameters(), *model.buffers())) - model.token.weight.nbytes


class LlamaCpp:
    """llama.cpp, with its default cache of 16 bits."""

    def __init__(self, weights, context):
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        self.library, self.context, self.folder = llama_cpp, context, tempfile.TemporaryDirectory()
        path = f"{self.folder.name}/model.gguf"
        write_gguf(path, load("float32", 1).model, FORMATS[weights])
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = context + TOKENS
        options.n_threads = options.n_threads_batch = os.cpu_count()
        self.session = llama_cpp.llama_init_from_model(model, options)
        self.feed(*range(context))

    def feed(self, *tokens):
        """Decode tokens."""
        ids = (self.library.llama_token * len(tokens))(*tokens)
        assert self.library.llama_decode(self.session, self.library.llama_batch_get_one(ids, len(tokens))) == 0
        self.library.llama_synchronize(self.session)

    def timed_pass(self):
        """The mean seconds of a token."""
        self.library.llama_memory_seq_rm(self.library.llama_get_memory(self.session), 0, self.context, -1)
        return seconds(lambda: [self.feed(token) for token in range(TOKENS)]) / TOKENS


def write_gguf(path, model, format):
    """The model as llama.cpp reads it. Its head is the table of tokens."""
    import gguf

    writer, kind, layer = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[format], model.layers[0]
    words, width = model.token.weight.shape
    settings = {"vocab_size": words, "embedding_length": width, "block_count": len(model.layers)}
    settings |= {"head_count": width // layer.size, "head_count_kv": layer.keys.shape[0], "context_length": 8192}
    settings |= {"feed_forward_length": layer.up.out_features, "layer_norm_rms_eps": model.norm.eps}
    for name, value in (settings | {"tokenizer_model": "no_vocab"}).items():
        getattr(writer, f"add_{name}")(value)
    for key, tensor in model.state_dict().items():
        name = ".".join(PARTS.get(part, part) for part in key.split("."))
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.numpy())
        elif key != "head.weight":
            writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def measure(case, options):
    """Race the two."""
    weights, context = CASES[case]
    with Worker(Ours, weights, context) as ours, Worker(LlamaCpp, weights, context) as theirs:
        times, size = race({"pliant": ours, "llama.cpp": theirs}, ROUNDS), ours.call("bytes_read")
    rates = [1 / statistics.median(each) for each in times.values()]
    measured = f"`decode`, {weights}, after {context} tokens, against llama.cpp"
    detail = "{:.0f} tokens/s; llama.cpp {:.0f}".format(*rates)
    yield Row(measured, speed_up(times, "pliant", ["llama.cpp"])[0], 1, detail, byte_rate=size * rates[0])


def perplexity(weights):
    """On windows that are spread evenly over the Python language reference."""
    import pliant

    chat = load(weights, WINDOW)
    tokens, model = pliant.tensor(chat.words.encode("\n\n".join(data.paragraphs()))), chat.model
    loss = pliant.compile(lambda row: pliant.nn.functional.cross_entropy(model.head(model(row[:-1], 0)), row[1:]))
    starts = [index * (len(tokens) // WINDOWS) for index in range(WINDOWS)]
    return math.exp(statistics.mean(loss(tokens[start : start + WINDOW]).item() for start in starts))


MEASURES = {case: functools.partial(measure, case) for case in CASES}

if __name__ == "__main__":
    for name in (*FORMATS, "int4"):
        print(f"{name:10}{perplexity(name):8.2f}", flush=True)
