"""The public names of PyTorch that Pliant lacks, each with the reason. `write_coverage.py` puts them on its page."""

import functools
import inspect
import re
from collections.abc import Iterator

import torch

import pliant

NAMESPACES = (
    *("", "Tensor", "linalg", "fft", "special", "signal.windows", "masked", "sparse", "nested", "func", "autograd"),
    *("nn", "nn.functional", "nn.init", "nn.utils", "optim", "optim.lr_scheduler", "distributions", "utils.data"),
)

# Whether a subpackage is an attribute depends on what has been imported, so these are not looked for but listed.
PACKAGES = (
    *("ao", "export", "futures", "fx", "hub", "library", "onnx", "overrides", "package", "profiler", "quantization"),
    *("quasirandom", "utils.tensorboard"),
)

# Each reason has a pattern for the names' paths. A name gets the first reason that fits.
REASONS = {
    "Other hardware, and its vendors' libraries. Pliant runs on the CPU.": r"""
        .*(cudnn|miopen|mkldnn|vulkan|cupti|_gpu_|ipu|xla|xpu|mtia|maia|is_mps).* | Tensor.record_stream | Event
        | Stream | AcceleratorError | OutOfMemoryError | get_device(_module)?
        | nn.functional.((Scaling|Swizzle)Type|(scaled_)?grouped_mm|scaled_mm) | sparse.*[sS]emi_?[sS]tructured.*
    """,
    "Quantized tensors, which PyTorch deprecates. Keep integers and their scales as plain tensors.": r"""
        .*(quant|qparams|qscheme|int_repr).* | (Tensor.)?q_.* | fbgemm_.* | qu?int\d.* | per_(channel|tensor)_.* | ao
    """,
    "Dtypes narrower than a byte, and complex halves. Pack the first into `uint8`, and use `complex64`.": r"""
        u?int[1-7] | bits?(\d.*)? | float4_.* | complex32 | (Tensor.)?chalf
    """,
    "Storages as objects. Memory is reached through tensors: `as_strided`, `view`, `frombuffer` and `.data =`.": r"""
        .*Storage(Base)? | (Tensor.)?(is_|untyped_)?storage(_type)? | from_file
        | Tensor.(set_|is_set_to|const_data_ptr)
    """,
    "Memory formats. A result that is not a view is always contiguous.": r"""
        .*(memory|contiguous)_format | channels_last_3d | layout | Tensor.dim_order
        | autograd.enforce_grad_layout_policy
    """,
    "Removed or deprecated in PyTorch. Use the name in `linalg`, or the one that its warning gives.": r"""
        (Tensor.)?(eig|lstsq|solve|symeig) | matrix_rank | (frobenius|nuclear)_norm | range
        | Tensor.(reinforce|volatile|resize|resize_as) | nn.(Container|NLLLoss2d|CrossMapLRN2d)
        | autograd.NestedIOFunction | sparse.\w+Tensor | set_autocast_cpu_.* | has_.*
    """,
    "The kernels behind `nn`. Use the module, or the function in `nn.functional`.": r"""
        .*_loss | kl_div | binary_cross_entropy_with_logits | (gru|lstm|rnn_relu|rnn_tanh)(_cell)? | batch_norm_.*
        | (feature_)?(alpha_)?dropout_? | native_.* | convolution | conv_tbc | embedding_.* | affine_grid_generator
        | adaptive_max_pool1d | norm_except_dim | Tensor.(hardshrink|prelu)
    """,
    "Methods in Pliant, as they are in PyTorch's documentation.": r"""
        as_strided_ | conj_physical_ | detach_ | resize_as_ | zero_
    """,
    "Only sparse or jagged tensors have these. PyTorch's dense tensors have the names too, and raise.": r"""
        Tensor.(c?(col|row)_indices|indices|values|coalesce|is_coalesced|to_padded_tensor)
    """,
    "Sparse tensors are COO, CSR or CSC, keep their size, and have products but no solvers.": r"""
        .*_bs[rc].* | .*sparse_(resize.*)? | sparse\..* | (\w+_)?(indices|values)_copy | [dh]smm | saddmm | lobpcg
    """,
    "A prototype in PyTorch. Use the functions of `masked`, or a jagged tensor.": r"masked\..*",
    "DataPipes, which PyTorch's own data library has dropped. Use `Dataset` and `IterableDataset`.": r"utils.data\..*",
    "They call Python for each element, or change a tensor's class. Write the function with ops.": r"""
        Tensor.(apply_|map_|map2_|as_subclass)
    """,
    "Rewrites of a model by hand. `compile` fuses by itself.": r"""
        nn.utils.fuse_.*
    """,
    "Settings of PyTorch's runtime. Pliant has one thread pool, is always deterministic, and caches no casts.": r"""
        .*(determinis|warn_always|autocast|multithreading).* | init_num_threads
        | set_anomaly_enabled | thread_safe_generator | .*is_inference.* | (Tensor.)?is_(distributed|neg)
        | Tensor.(grad_dtype|is_pinned) | nn.LinearCrossEntropyOptions
    """,
    "PyTorch's own tracers and exporters. Use `compile` and `jit.save`, in which sizes are always symbolic.": r"""
        sym_.* | Sym(Int|Float|Bool) | fx | export | onnx | library | overrides | package | fork | wait
        | futures | Future | func.(functionalize|debug_unwrap) | (Tensor.)?slice_inverse
    """,
    "Other tools. Use `pliant.profile`, `tensorboardX`, `huggingface_hub`, `einops` and `scipy.stats.qmc`.": r"""
        profiler | utils.tensorboard | hub | quasirandom | func.rearrange
    """,
    "Internals of PyTorch that lack an underscore, most of them TorchScript's.": r"""
        [A-Z]\w* | (parse|import_ir)_.* | merge_type_from_type_comment | unify_type_list | classproperty | typename
        | compiled_with_cxx11_abi | get_file_path | prepare_multiprocessing_environment | nn.factory_kwargs
        | optim.swap_in_optimizer_params_and_state
        | Tensor.(index|name|output_nr|module_load) | linalg.common_notes
        | nn.functional.([A-Z]\w*|.*_torch_function.*|.*_notes|assert_int_or_pair|boolean_dispatch)
    """,
}


def _is_pytorchs(value: object) -> bool:
    """Whether a value is more than something that a module of PyTorch's happens to import."""
    home = getattr(value, "__module__", None) or "torch"
    return home.partition(".")[0] == "torch" and not inspect.ismodule(value)


def _missing() -> Iterator[str]:
    yield from PACKAGES
    for path in NAMESPACES:
        theirs, ours = (functools.reduce(getattr, filter(None, path.split(".")), root) for root in (torch, pliant))
        for name in getattr(theirs, "__all__", None) or dir(theirs):
            if not name.startswith("_") and not hasattr(ours, name) and _is_pytorchs(getattr(theirs, name, None)):
                yield f"{path}.{name}".lstrip(".")


def by_reason() -> dict[str, list[str]]:
    """The missing names under each reason. It raises if one has none."""
    found: dict[str, list[str]] = {reason: [] for reason in REASONS}
    unexplained = []
    for name in sorted(set(_missing()), key=lambda name: (name.lower(), name)):
        reasons = (reason for reason, pattern in REASONS.items() if re.fullmatch(pattern, name, re.VERBOSE))
        found.get(next(reasons, ""), unexplained).append(name)
    if unexplained:
        raise LookupError(f"tools/left_out.py gives no reason why Pliant lacks {unexplained}")
    return {reason: names for reason, names in found.items() if names}
