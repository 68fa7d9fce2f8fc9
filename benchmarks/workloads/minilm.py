"""The pretrained sentence encoder all-MiniLM-L6-v2: on jagged batches in Pliant, and on padded ones in its peers."""

import importlib
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from workloads import data

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
WIDTH, HEADS, LAYERS = 384, 12, 6


def batches(rng, size, by_length):
    """Token ids, positions and offsets of real paragraphs, `size` at a time."""
    settings = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_text("utf-8"))
    settings["truncation"]["max_length"] = data.MAX_LEN
    tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None}))
    # From release 1 of tokenizers on, only a compiled one encodes.
    encode = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode
    texts = rng.permutation(data.paragraphs())[: min(16 * size + 64, 512)]
    rows = [encode(str(text)).ids for text in texts]
    if by_length:
        rows.sort(key=len)
    return [data.packed(rows[start : start + size]) for start in range(0, len(rows), size)]


def bert(T):
    """The forward pass, for any module `T` with PyTorch's interface."""
    F = T.nn.functional
    weights = {
        name: T.from_numpy(array) for name, array in load_file(hf_hub_download(MODEL, "model.safetensors")).items()
    }

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, (WIDTH,), weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"], 1e-12)

    def forward(ids, places, mask=None):
        x = F.embedding(ids, weights["embeddings.word_embeddings.weight"])
        x = x + weights["embeddings.token_type_embeddings.weight"][0]
        x = norm("embeddings", x + F.embedding(places, weights["embeddings.position_embeddings.weight"]))
        for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
            projections = (linear(f"{layer}.attention.self.{name}", x) for name in ("query", "key", "value"))
            heads = (part.unflatten(-1, (HEADS, WIDTH // HEADS)).transpose(1, 2) for part in projections)
            mixed = F.scaled_dot_product_attention(*heads, attn_mask=mask).transpose(1, 2).flatten(-2)
            x = norm(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", mixed))
            hidden = F.gelu(linear(f"{layer}.intermediate.dense", x))
            x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", hidden))
        return x

    return forward


def pool(x, mask):
    """The mean of each row's real tokens."""
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


def build(engine):
    """A function from a batch to its sentence embeddings, all NumPy arrays."""
    library = importlib.import_module(engine)
    if engine == "onnxruntime":
        path = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
        session = library.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run_session(*batch):
            ids, _, mask = data.padded(*batch)
            feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
            return pool(session.run(None, feed)[0], mask)

        return run_session
    forward = bert(library)
    if engine == "torch":

        def run_padded(*batch):
            ids, places, mask = map(library.from_numpy, data.padded(*batch))
            return pool(forward(ids, places, mask[:, None, None]), mask).numpy()

        return run_padded
    wrap = library.jagged.from_offsets
    embed = library.compile(lambda ids, places, offsets: forward(wrap(ids, offsets), wrap(places, offsets)).mean(1))
    return lambda *batch: embed(*map(library.from_numpy, batch)).numpy()
