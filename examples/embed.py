"""Embed each paragraph of a text file with all-MiniLM-L6-v2, on jagged batches: no padding, no mask, one compile.

    python examples/embed.py notes.txt --query "how do I cancel an order?"
    python examples/embed.py notes.txt --output notes.npy --model path/to/all-MiniLM-L6-v2

The embeddings have unit length, as those of sentence-transformers do, so a dot product is a cosine similarity.
This needs the `examples` extra.
"""

import argparse
import json
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import pliant
import pliant.nn.functional as F
from pliant import jagged, nn
from pliant.demo.corpus import UnusableFile, read_text, split_paragraphs

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
# sentence-transformers cuts a text at this length too.
MOST_TOKENS = 256
BATCH_SIZE = 32
# The checkpoint's name for each of the modules below.
STORED_NAMES = {
    "token": "embeddings.word_embeddings",
    "place": "embeddings.position_embeddings",
    "kind": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "mix": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "output_norm": "output.LayerNorm",
}


class Layer(nn.Module):
    """One layer of BERT. Attention stays within each row of a jagged batch, so there is no mask."""

    def __init__(self, config):
        super().__init__()
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.heads = config["num_attention_heads"]
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.attention_norm, self.output_norm = (nn.LayerNorm(width, config["layer_norm_eps"]) for _ in range(2))

    def forward(self, x):
        heads = (part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value))
        attended = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(-2)
        x = self.attention_norm(x + self.mix(attended))
        return self.output_norm(x + self.down(F.gelu(self.up(x))))


class SentenceEncoder(nn.Module):
    """BERT, and then the mean of each row's tokens."""

    def __init__(self, config):
        super().__init__()
        width = config["hidden_size"]
        self.token = nn.Embedding(config["vocab_size"], width)
        self.place = nn.Embedding(config["max_position_embeddings"], width)
        self.kind = nn.Embedding(config["type_vocab_size"], width)
        self.norm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.layers = nn.Sequential(*(Layer(config) for _ in range(config["num_hidden_layers"])))

    def forward(self, ids):
        x = self.token(ids) + self.place(pliant.arange(ids.shape[1])) + self.kind.weight[0]
        return F.normalize(self.layers(self.norm(x)).mean(1))


def load(name):
    """The compiled encoder and its tokenizer, from a folder or else from Hugging Face."""
    paths = [Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file)) for file in FILES]
    config_path, weights_path, tokenizer_path = (path.resolve(strict=True) for path in paths)
    config = json.loads(config_path.read_text(encoding="utf-8"))
    if (kind := (config.get("model_type"), config.get("hidden_act"))) != ("bert", "gelu"):
        raise ValueError(f"its model_type and hidden_act are {kind}, not ('bert', 'gelu')")
    model, stored = SentenceEncoder(config), load_file(weights_path)
    names = {key: ".".join(STORED_NAMES.get(part, part) for part in key.split(".")) for key in model.state_dict()}
    model.load_state_dict({key: pliant.from_numpy(stored[name]) for key, name in names.items()})
    longest = min(MOST_TOKENS, config["max_position_embeddings"])
    truncation = {"max_length": longest, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
    settings = json.loads(tokenizer_path.read_text(encoding="utf-8")) | {"padding": None, "truncation": truncation}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    # From release 1 of tokenizers on, only a compiled one encodes.
    return pliant.compile(model.eval()), tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@pliant.no_grad()
def embed(model, rows):
    """An array with an embedding for each row of token ids."""
    batches = (rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE))
    return np.concatenate([model(jagged.from_list(batch)).numpy() for batch in batches])


def main(arguments=None):
    """Embed a file, save the embeddings if asked to, and show the paragraphs nearest to a query."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="plain text, with blank lines between paragraphs")
    parser.add_argument("--encoding", default="utf-8", help="of the file, such as cp1252 (default: %(default)s)")
    parser.add_argument("--lines", action="store_true", help="take each line as a paragraph")
    parser.add_argument("--model", default=MODEL, help=f"a name on Hugging Face, or a folder with {', '.join(FILES)}")
    parser.add_argument("--output", type=Path, help="a .npy file for the embeddings, one row for each paragraph")
    parser.add_argument("--query", help="what to look for; by default, the first paragraph")
    options = parser.parse_args(arguments)
    try:
        paragraphs = split_paragraphs(read_text(options.file, options.encoding), options.lines)
    except UnusableFile as error:
        sys.exit(str(error))
    if not paragraphs:
        sys.exit(f"{options.file} is empty; give a file with some text")
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        sys.exit(f"cannot write {options.output}; give --output the name of a file in a folder that exists")
    try:
        model, tokenizer = load(options.model)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"cannot load the model {options.model}: {error}\nGive --model a folder with {', '.join(FILES)}.")

    start = time.perf_counter()
    rows = [tokenizer.encode(paragraph).ids for paragraph in paragraphs]
    embeddings = embed(model, rows)
    print(f"Embedded {len(rows)} paragraphs, {sum(map(len, rows))} tokens, in {time.perf_counter() - start:.1f} s.")
    if full := sum(len(row) >= MOST_TOKENS for row in rows):
        print(f"{full} reached {MOST_TOKENS} tokens and were cut there. If each line is a paragraph, pass --lines.")
    if options.output:
        np.save(options.output, embeddings)

    query = options.query or paragraphs[0]
    similarities = embeddings @ embed(model, [tokenizer.encode(query).ids])[0]
    print(f"Nearest to: {textwrap.shorten(query, 100)}")
    for position in np.argsort(-similarities, kind="stable")[:5]:
        print(f"{similarities[position]:6.3f}  #{position + 1:<5} {paragraphs[position][:100]}")
    return embeddings


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # The terminal may not have every character of the file.
    main()
