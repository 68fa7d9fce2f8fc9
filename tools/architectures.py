"""Try every causal and masked language model of `transformers`, shrunk, and keep the outcomes for the coverage page.

An architecture counts if PyTorch runs it once it is shrunk. It passes if three batches give PyTorch's logits at the
real positions, in at most two compiles and with no uncompiled call. Without padding, each row is compared with what it
gets alone.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import sys
import warnings
from pathlib import Path

RESULTS = Path(__file__).with_suffix(".json")
MODES = ("compile", "without_padding")
BATCHES = ((7, 3), (21, 2, 9), (4, 3))
MOST_PARAMETERS, MOST_SECONDS, TOO_ODD = 20_000_000, 180, 2
# What each setting becomes, under the names that configurations have for it.
SHRUNK = {
    128: "vocab_size",
    96: "intermediate_size ffn_dim d_ff n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size",
    64: "hidden_size d_model n_embd dim embedding_size emb_dim hidden_dim word_embed_proj_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size",
    16: "head_dim",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts""",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts_per_tok",
}


def small_model(name, auto):
    """An architecture with random weights."""
    import torch
    from transformers import AutoConfig

    sizes = {setting: size for size, settings in SHRUNK.items() for setting in settings.split()}
    numbers = [setting for setting, value in AutoConfig.for_model(name).to_dict().items() if type(value) is int]
    settings = {each: sizes.get(each, 1) for each in numbers if each in sizes or each.endswith("_token_id")}
    config = AutoConfig.for_model(name, **settings)
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() >= MOST_PARAMETERS:
            raise ValueError("it stays too large")
    return auto.from_config(config).float().eval()


def attempt(name, auto, mode):
    """Exit with 0 if the architecture passes, and with `TOO_ODD` if PyTorch cannot run it."""
    import torch

    import pliant

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    masks = [torch.arange(max(lengths)) < torch.tensor(lengths)[:, None] for lengths in BATCHES]
    batches = [(torch.randint(3, 90, mask.shape) * mask, mask) for mask in masks]

    def together(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask.long()).logits[mask]

    def alone(model, ids, mask):
        return torch.cat([model(input_ids=row[is_real][None]).logits[0] for row, is_real in zip(ids, mask)])

    try:
        model = small_model(name, auto)
        wanted = [(together if mode == "compile" else alone)(model, *batch) for batch in batches]
    except Exception:
        sys.exit(TOO_ODD)
    if not all(logits.isfinite().all() for logits in wanted):
        sys.exit(TOO_ODD)
    warnings.simplefilter("error", pliant.RecompileWarning)
    try:
        fast = (pliant.compile if mode == "compile" else pliant.interop.without_padding)(model)
        for batch, logits in zip(batches, wanted):
            if not (together(fast, *batch) - logits).abs().max() <= 1e-3 * logits.abs().max() + 1e-5:
                raise ValueError("the logits differ")
        if fast.compile_count > 2:
            raise ValueError(f"it takes {fast.compile_count} compiles")
    except Exception as error:
        sys.exit(f"{name}, {mode}: {error}")


def section():
    """The lines for the coverage page."""
    results = json.loads(RESULTS.read_text())
    lines = [
        "## Architectures of transformers\n",
        f"`make architectures` shrinks each causal and masked language model of transformers {results['version']}. One",
        "passes if three batches give PyTorch's logits, in at most two compiles and with no uncompiled call. Without",
        "padding, each row is compared with what it gets alone.",
        "[PyTorch's models](pytorch-models.md#what-does-not-pass) says what becomes of the others.\n",
        "| Call | Outcome | Count | Architectures |",
        "| --- | --- | --- | --- |",
    ]
    names = sorted({name for mode in MODES for name in results[mode]})
    for mode in MODES:
        for passes, outcome in ((True, "Passes"), (False, "Does not pass"), (None, "Not tried")):
            if found := [f"`{name}`" for name in names if results[mode].get(name) is passes]:
                lines.append(f"| `{mode}` | {outcome} | {len(found)} | {', '.join(found)} |")
    return [*lines, ""]


def main():
    """Try the chosen architectures, each in a process of its own, and keep the earlier outcomes of the others."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="for the names of the architectures")
    parser.add_argument("--mode", choices=MODES)
    options = parser.parse_args()
    # Some default configurations name a model to download.
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    import transformers
    from transformers.models.auto import modeling_auto

    import pliant.interop.pytorch.dialect  # noqa: F401  (each process would load it otherwise)

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.BertModel  # noqa: B018  (it loads what all models share)
    autos = dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM)
    autos |= dict.fromkeys(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM)
    # Otherwise each process would copy all that is loaded by now, just to search it for garbage.
    gc.freeze()
    results = json.loads(RESULTS.read_text()) | {"version": transformers.__version__}
    for mode in [options.mode] if options.mode else MODES:
        for name in filter(re.compile(options.pattern).search, sorted(autos)):
            process = multiprocessing.get_context("fork").Process(target=attempt, args=(name, autos[name], mode))
            process.start()
            process.join(MOST_SECONDS)
            if process.exitcode not in (0, 1, TOO_ODD):
                print(f"{name}, {mode}: it crashes or takes too long", flush=True)
                process.kill()
            results[mode].pop(name, None)
            results[mode] |= {} if process.exitcode == TOO_ODD else {name: process.exitcode == 0}
            RESULTS.write_text(json.dumps(results, indent=0, sort_keys=True) + "\n")
        print(f"{mode}: {sum(results[mode].values())} of {len(results[mode])} pass")


if __name__ == "__main__":
    main()
