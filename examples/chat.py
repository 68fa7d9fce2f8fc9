"""Chat with SmolLM2-135M, whose weights are kept in 32, 16, 8 or 4 bits, and see how many tokens a second it writes.

    python examples/chat.py                                    # type a message a line; Ctrl-D ends
    python examples/chat.py "Why is the sky blue?" --weights int4 --model path/to/SmolLM2-135M-Instruct

The model is plain tensor code with a key-value cache. This needs the `examples` extra.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import pliant
import pliant.nn.functional as F
from pliant import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
FORMATS = ("float32", "bfloat16", "int8", "int4")
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = "<|im_start|>", "<|im_end|>"
# The checkpoint's name for each of the modules below.
STORED_NAMES = {
    "token": "model.embed_tokens",
    "layers": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "mix": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}


class HalfLinear(nn.Linear):
    """A layer whose weight is kept in bfloat16 and widened as it is read. The compiler makes no wide copy."""

    def forward(self, x):
        return F.linear(x, self.weight.float())


def rotated(x, angles):
    """Rotary position embedding."""
    first, second = x.chunk(2, -1)
    return x * angles.cos() + pliant.cat([-second, first], -1) * angles.sin()


class Layer(nn.Module):
    """One layer of Llama, with its part of the cache."""

    def __init__(self, config, linear, room):
        super().__init__()
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.size, shared = width // config["num_attention_heads"], config["num_key_value_heads"]
        self.query, self.mix = linear(width, width), linear(width, width)
        self.key, self.value = linear(width, shared * self.size), linear(width, shared * self.size)
        self.gate, self.up, self.down = linear(width, hidden), linear(width, hidden), linear(hidden, width)
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, config["rms_norm_eps"]) for _ in range(2))
        self.keys, self.values = (nn.Buffer(pliant.zeros(shared, room, self.size), persistent=False) for _ in range(2))

    def forward(self, x, start, angles, mask):
        h, stop = self.attention_norm(x), start + x.shape[0]
        q, k, v = (part(h).unflatten(1, (-1, self.size)).transpose(0, 1) for part in (self.query, self.key, self.value))
        self.keys[:, start:stop], self.values[:, start:stop] = rotated(k, angles), v
        seen = self.keys[:, :stop], self.values[:, :stop]
        attended = F.scaled_dot_product_attention(rotated(q, angles), *seen, mask, enable_gqa=True)
        x = x + self.mix(attended.transpose(0, 1).flatten(1))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    """A decoder with room for a conversation of `room` tokens. Its matrices have no memory until they are loaded."""

    def __init__(self, config, weights, room):
        super().__init__()

        def linear(inputs, outputs):
            if weights == "bfloat16":
                return HalfLinear(inputs, outputs, bias=False, device="meta", dtype=pliant.bfloat16)
            return nn.Linear(inputs, outputs, bias=False, device="meta")

        self.room, width = room, config["hidden_size"]
        self.token = nn.Embedding(config["vocab_size"], width, device="meta")
        self.head = linear(width, config["vocab_size"])
        self.layers = nn.ModuleList(Layer(config, linear, room) for _ in range(config["num_hidden_layers"]))
        self.norm, size = nn.RMSNorm(width, config["rms_norm_eps"]), self.layers[0].size
        self.frequencies = (config["rope_theta"] ** (-pliant.arange(0, size, 2) / size)).tile(2)

    def forward(self, tokens, start):
        """The features of tokens that follow the first `start` of the conversation, which the cache then holds too."""
        x, places = self.token(tokens), start + pliant.arange(tokens.shape[0])
        mask = pliant.arange(start + tokens.shape[0]) <= places[:, None]
        for layer in self.layers:
            x = layer(x, start, places[:, None] * self.frequencies, mask)
        return self.norm(x)


def load(name, weights, room):
    """The model and its vocabulary, from a folder or else from Hugging Face."""
    paths = [Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file)) for file in FILES]
    config = json.loads(paths[0].read_text(encoding="utf-8"))
    kind = [config.get(key) for key in ("model_type", "rope_scaling")]
    if kind != ["llama", None] or config.get("attention_bias") or config.get("mlp_bias"):
        raise ValueError("it is not a Llama without biases and without rope_scaling")
    model, stored = Llama(config, weights, min(room, config["max_position_embeddings"])), pliant.load(paths[1])
    stored.setdefault("lm_head.weight", stored["model.embed_tokens.weight"])
    state = {
        key: stored[".".join(STORED_NAMES.get(part, part) for part in key.split("."))].to(blank.dtype, copy=True)
        for key, blank in model.state_dict().items()
    }
    model.load_state_dict(state, assign=True)
    if weights.startswith("int"):
        nn.quantize(model, weights)
    return model.requires_grad_(False), Vocabulary(json.loads(paths[2].read_text(encoding="utf-8")))


class Vocabulary:
    """Text to tokens and back. A message that spells one of the marks between messages stays text."""

    def __init__(self, settings):
        marks = {token["content"]: token["id"] for token in settings["added_tokens"]}
        self.start, self.end = marks[START], marks[END]
        tokenizer = Tokenizer.from_str(json.dumps(settings | {"added_tokens": []}))
        # From release 1 of tokenizers on, only a compiled one encodes.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.decode = self.tokenizer.decode

    def encode(self, text):
        """The tokens of a text."""
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def turn(self, role, text):
        """The tokens of one message."""
        return [self.start, *self.encode(f"{role}\n{text}"), self.end, *self.encode("\n")]


class Chat:
    """A conversation. One program reads any number of tokens, and a faster one reads one."""

    def __init__(self, model, words):
        self.model, self.words, self.length, self.unread = model, words, 0, words.turn("system", SYSTEM)
        self.read = pliant.compile(lambda tokens, start: model.head(model(tokens, start)[-1]).argmax())
        self.read_one = pliant.compile(lambda token, start: model.head(model(token.view(1), start)[0]).argmax())

    def answer(self, message, most):
        """Yield the likeliest tokens of the reply, at most `most`."""
        words = self.words
        prompt = [*self.unread, *words.turn("user", message), words.start, *words.encode("assistant\n")]
        most = min(most, self.model.room - self.length - len(prompt))
        if most <= 0:
            raise ValueError(f"the conversation would outgrow its {self.model.room} tokens; start a new one")
        token = self.read(pliant.tensor(prompt), self.length)
        self.length, self.unread = self.length + len(prompt), [words.end, *words.encode("\n")]
        for _ in range(most):
            if token.item() == words.end:
                break
            yield token.item()
            token = self.read_one(token, self.length)
            self.length += 1


def reply(chat, message, most):
    """Print a reply as it is written, and its speed."""
    tokens, times, shown = [], [], ""
    for token in chat.answer(message, most):
        tokens.append(token)
        times.append(time.perf_counter())
        # A token may end inside a character.
        text = chat.words.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[len(shown) :], end="", flush=True)
        shown = text
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    # The median leaves out the steps that compile.
    print(f"\n[{len(tokens)} tokens" + (f", {1 / statistics.median(gaps):.0f} a second]" if gaps else "]"))
    return tokens


def main(arguments=None):
    """Answer one message, or each line that is typed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("message", nargs="?", help="what to answer; by default, each line of the input")
    parser.add_argument("--model", default=MODEL, help=f"a name on Hugging Face, or a folder with {', '.join(FILES)}")
    parser.add_argument("--weights", choices=FORMATS, default="int8", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=256, help="the longest reply (default: %(default)s)")
    parser.add_argument("--context", type=int, default=4096, help="the longest conversation (default: %(default)s)")
    options = parser.parse_args(arguments)
    if min(options.tokens, options.context) < 1:
        parser.error("--tokens and --context must be at least 1")
    try:
        chat = Chat(*load(options.model, options.weights, options.context))
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"cannot load the model {options.model}: {error}\nGive --model a folder with {', '.join(FILES)}.")
    if options.message is None:
        print("Type a message and press Enter. The first reply waits for the model to compile.", file=sys.stderr)
    messages = filter(None, map(str.strip, sys.stdin)) if options.message is None else [options.message]
    try:
        return [reply(chat, message, options.tokens) for message in messages]
    except ValueError as error:
        sys.exit(f"{error}, or raise --context")


if __name__ == "__main__":
    main()
