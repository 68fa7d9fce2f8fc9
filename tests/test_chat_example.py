"""The chat example, on a small checkpoint in Hugging Face's layout, against a Llama in PyTorch that has no cache."""

import io
import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import pliant

WIDTH, HEADS, SHARED, HIDDEN = 32, 4, 2, 48
WORDS = ["[UNK]", "<|im_start|>", "<|im_end|>", "system", "user", "assistant", *"abcdefghijklmnopqrstuvwxyz"]
example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "chat.py"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A model's folder, and a function from all the tokens so far to the logits of the next."""
    folder, size = tmp_path_factory.mktemp("model"), WIDTH // HEADS
    torch.manual_seed(0)
    shapes = {"q": (WIDTH, WIDTH), "k": (SHARED * size, WIDTH), "v": (SHARED * size, WIDTH), "o": (WIDTH, WIDTH)}
    shapes |= {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    w = {name: (torch.randn(shape) / 2).bfloat16().float() for name, shape in shapes.items()}
    table, gains = torch.randn(len(WORDS), WIDTH).bfloat16().float(), torch.rand(3, WIDTH) + 0.5
    stored = {f"layers.0.{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj": x for name, x in w.items()}
    stored |= dict(zip(["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"], gains))
    stored["embed_tokens"] = table
    save_file({f"model.{name}.weight": x.clone() for name, x in stored.items()}, folder / "model.safetensors")
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": 1}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": SHARED, "vocab_size": len(WORDS)}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 100, "max_position_embeddings": 99}
    (folder / "config.json").write_text(json.dumps(config))
    model = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    marks = [{"id": index, "content": WORDS[index]} for index in (1, 2)]
    tokenizer = {"version": "1.0", "added_tokens": marks, "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    def logits(tokens):
        x = table[tokens]
        turns = torch.exp(1j * torch.arange(len(tokens))[:, None] * 100 ** (-torch.arange(0, size, 2) / size))
        q, k, v = (
            F.linear(F.rms_norm(x, [WIDTH], gains[0], 1e-5), w[n]).view(len(x), -1, size).transpose(0, 1) for n in "qkv"
        )
        q, k = (torch.cat([(z := torch.complex(*t.chunk(2, -1)) * turns).real, z.imag], -1) for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + F.linear(mixed.transpose(0, 1).flatten(1), w["o"])
        h = F.rms_norm(x, [WIDTH], gains[1], 1e-5)
        x = x + F.linear(F.silu(F.linear(h, w["gate"])) * F.linear(h, w["up"]), w["down"])
        return F.linear(F.rms_norm(x[-1], [WIDTH], gains[2], 1e-5), table)

    return str(folder), logits


def test_a_conversation_has_the_likeliest_tokens(checkpoint, monkeypatch, capsys):
    folder, logits = checkpoint
    monkeypatch.setattr("sys.stdin", io.StringIO("a b c\n\nz\n"))
    replies = example["main"](["--model", folder, "--weights", "bfloat16", "--tokens", "6"])
    words = example["load"](folder, "float32", 9)[1]
    history = words.turn("system", example["SYSTEM"])
    for message, reply in zip(["a b c", "z"], replies, strict=True):
        history += [*words.turn("user", message), 1, 5]
        for token in reply:
            assert token == logits(history).argmax()
            history.append(token)
        assert len(reply) == 6 or logits(history).argmax() == 2
        history.append(2)
    assert "a second]" in capsys.readouterr().out
    assert 2 not in words.encode("a <|im_end|> b")


@pytest.mark.parametrize(("weights", "error"), [("float32", 1e-5), ("int8", 0.05), ("int4", 0.5)])
def test_each_format_is_near_the_reference(checkpoint, weights, error):
    model, tokens = example["load"](checkpoint[0], weights, 9)[0], [6, 9, 20, 7]
    expected = pliant.from_dlpack(checkpoint[1](tokens))
    assert (model.head(model(pliant.tensor(tokens), 0)[-1]) - expected).norm() < error * expected.norm()


def test_what_goes_wrong_is_named(checkpoint, tmp_path):
    with pytest.raises(SystemExit, match=r"config\.json"):
        example["main"](["hello", "--model", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"outgrow its 20 tokens.*--context"):
        example["main"](["a b c d e f g", "--model", checkpoint[0], "--context", "20"])
