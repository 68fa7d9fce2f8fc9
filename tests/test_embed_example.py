"""The embedding example, on a small checkpoint in Hugging Face's layout, against PyTorch's own encoder layers."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

WIDTH, HEADS, HIDDEN, LAYERS, PLACES = 24, 3, 40, 2, 12
WORDS = ["[UNK]", "red", "green", "blue", "café", "sky", "sea"]
PARAGRAPHS = ["red sky", "blue", "green sea café blue sky", " ".join(["sea", "red"] * 10), "blue"]
example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "embed.py"))


def stored_layer(layer):
    attention = layer.self_attn
    for name, weight, bias in zip(
        ("query", "key", "value"), attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
    ):
        yield f"attention.self.{name}", {"weight": weight, "bias": bias}
    yield "attention.output.dense", attention.out_proj.state_dict()
    yield "attention.output.LayerNorm", layer.norm1.state_dict()
    yield "intermediate.dense", layer.linear1.state_dict()
    yield "output.dense", layer.linear2.state_dict()
    yield "output.LayerNorm", layer.norm2.state_dict()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A model's folder, and the embeddings that it should give."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    nn = torch.nn
    token, place, kind = (nn.Embedding(count, WIDTH) for count in (len(WORDS), PLACES, 2))
    layers = [nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0.0, "gelu", 1e-12) for _ in range(LAYERS)]
    body = nn.Sequential(nn.LayerNorm(WIDTH, 1e-12), *layers).requires_grad_(False)
    for parameter in body.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    names = ("word_embeddings", "position_embeddings", "token_type_embeddings", "LayerNorm")
    modules = {f"embeddings.{name}": module.state_dict() for name, module in zip(names, (token, place, kind, body[0]))}
    for index, layer in enumerate(layers):
        modules |= {f"encoder.layer.{index}.{name}": state for name, state in stored_layer(layer)}
    tensors = {f"{name}.{key}": value.clone() for name, state in modules.items() for key, value in state.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_hidden_layers": LAYERS,
        "layer_norm_eps": 1e-12,
        "vocab_size": len(WORDS),
        "max_position_embeddings": PLACES,
        "type_vocab_size": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    rows = [torch.tensor([vocabulary[word] for word in text.split()[:PLACES]]) for text in PARAGRAPHS]
    means = [body(token(row) + place.weight[: len(row)] + kind.weight[0]).mean(0) for row in rows]
    return folder, nn.functional.normalize(torch.stack(means)).detach().numpy()


@pytest.mark.parametrize(
    ("separator", "encoding", "flags"),
    [("\n\n", "utf-8", []), ("\r\n \r\n", "utf-16", ["--encoding", "utf-16"]), ("\n", "utf-8-sig", ["--lines"])],
)
def test_each_paragraph_gets_the_reference_embedding(checkpoint, tmp_path, capsys, separator, encoding, flags):
    folder, expected = checkpoint
    text, output = tmp_path / "text.txt", tmp_path / "embeddings.npy"
    text.write_bytes(separator.join(PARAGRAPHS).encode(encoding))
    example["main"]([str(text), "--model", str(folder), "--output", str(output), "--query", PARAGRAPHS[2], *flags])
    np.testing.assert_allclose(np.load(output), expected, atol=1e-5)
    assert " 1.000  #3 " in capsys.readouterr().out.splitlines()[2]


def test_batches_of_any_shape_share_one_program(checkpoint):
    model, _ = example["load"](str(checkpoint[0]))
    assert example["embed"](model, [[1] * (1 + index % PLACES) for index in range(33)]).shape == (33, WIDTH)
    assert model.compile_count == 1


@pytest.mark.parametrize(
    ("contents", "message"), [(b" \n", "is empty"), (b"\0\1\2" * 9, "binary"), (b"sky", "config.json")]
)
def test_an_unusable_file_or_model_is_named(tmp_path, contents, message):
    (tmp_path / "text.txt").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        example["main"]([str(tmp_path / "text.txt"), "--model", str(tmp_path)])


@pytest.mark.parametrize("output", [".", "missing/embeddings.npy"])
def test_an_output_that_is_no_file_is_refused_before_the_work(tmp_path, output):
    (tmp_path / "text.txt").write_text("sky")
    with pytest.raises(SystemExit, match="cannot write"):
        example["main"]([str(tmp_path / "text.txt"), "--model", str(tmp_path), "--output", str(tmp_path / output)])
