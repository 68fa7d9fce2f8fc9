"""The modules of PyTorch that Pliant lacks. Under `pliant.run` they can be imported, and raise when they are used.

Programs often import what only one of their options needs, as `torch.onnx` or TensorBoard's `SummaryWriter`.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from pliant._aliases import COVERAGE_NOTE


class _Label(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """A name for a block in PyTorch's profiler."""

    def __init__(self, name: str, args: str | None = None) -> None:
        super().__init__()


# PyTorch's public submodules, by package. A misspelt import, or one of a missing function, still fails at once.
SUBMODULES = {
    "torch": """ao contrib cpu export func functional futures fx hub library masked monitor mtia nativert numa onnx
        overrides package profiler quantization quasirandom return_types signal sparse storage torch_version types""",
    "torch.accelerator": "graphs memory",
    "torch.autograd": "anomaly_mode forward_ad graph profiler profiler_legacy profiler_util",
    "torch.backends": """cusparselt kleidiai mha miopen mkl mkldnn nnpack openmp opt_einsum python_native quantized
        xeon xnnpack""",
    "torch.cuda": """comm gds graphs green_contexts jiterator memory nccl nvtx profiler random sparse streams
        tunable""",
    "torch.cuda.amp": "common",
    "torch.distributed": """algorithms argparse_util autograd c10d_logger checkpoint collective_utils config constants
        debug device_mesh distributed_c10d elastic flight_recorder fsdp launch launcher logging_handlers nn optim
        pipelining remote_device rendezvous rpc run tensor utils""",
    "torch.jit": "frontend generate_bytecode mobile quantized supported_ops unsupported_tensor_ops",
    "torch.mps": "event profiler",
    "torch.multiprocessing": "pool queue reductions spawn",
    "torch.nn": "backends cpp grad intrinsic qat quantizable quantized",
    "torch.nn.attention": "bias experimental varlen",
    "torch.nn.modules": "linear_cross_entropy linear_cross_entropy_options",
    "torch.nn.parallel": "comm data_parallel distributed parallel_apply replicate scatter_gather",
    "torch.nn.utils": "memory_format",
    "torch.utils": """backcompat backend_registration benchmark bundled_inputs collect_env cpp_backtrace cpp_extension
        debug_log deterministic file_baton flop_counter hipify hooks jit mkldnn mobile_optimizer model_dump model_zoo
        module_tracker show_pickle tensorboard throughput_benchmark viz weak""",
    "torch.utils.data": "backward_compatibility datapipes graph graph_settings",
    "torch.xpu": "graphs memory random streams",
}

# What missing modules have nevertheless, by the path of the value in Pliant or as the value itself. These are names
# that models use in passing, and PyTorch's further paths for what Pliant has.
MEMBERS: dict[str, dict[str, object]] = {
    "torch._C": {"_log_api_usage_once": lambda name: None, "_get_tracing_state": lambda: None},
    "torch.autograd.profiler": {"record_function": _Label},
    "torch.backends.mha": {"set_fastpath_enabled": lambda value: None},
    "torch.backends.mkl": {"is_available": lambda: False},
    "torch.backends.mkldnn": {"is_available": lambda: False},
    "torch.fx": {"wrap": lambda function: function},
    "torch.nn.parallel.data_parallel": {"DataParallel": "nn.parallel", "data_parallel": "nn.parallel"},
    "torch.nn.parallel.distributed": {"DistributedDataParallel": "nn.parallel"},
    "torch.onnx": {"is_in_onnx_export": lambda: False},
    "torch.profiler": {"record_function": _Label},
    "torch.utils.data._utils.collate": {"default_collate": "utils.data", "default_convert": "utils.data"},
    "torch.utils.hooks": {"RemovableHandle": "autograd.hooks"},
}


def _in_pytorch(path: str) -> str:
    root, dot, rest = path.partition(".")
    return f"torch{dot}{rest}" if root == "pliant" else path


class MissingModule(ModuleType):
    """A module that Pliant lacks, or a name that was imported from one."""

    def _refuse(self, use: str) -> NoReturn:
        name = _in_pytorch(self.__name__)
        raise AttributeError(f"{use.replace('{}', name, 1)}: Pliant has no {name}; {COVERAGE_NOTE}", obj=self)

    def __getattr__(self, name: str) -> object:
        if (member := MEMBERS.get(_in_pytorch(self.__name__), {}).get(name)) is not None:
            return getattr(importlib.import_module(f"pliant.{member}"), name) if isinstance(member, str) else member
        # After this error `from module import name` tries a submodule, and so gets another of these.
        self._refuse("{}." + name)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        self._refuse("{}()")

    def __mro_entries__(self, bases: tuple[object, ...]) -> NoReturn:
        self._refuse("a subclass of {}")

    def __or__(self, other: object) -> type:
        """In an annotation, such as `SummaryWriter | None`."""
        return object

    __ror__ = __or__


class MissingModuleFinder:
    """The last entry of `sys.meta_path`. It sees Pliant's paths, for which PyTorch's are other names."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        listed = SUBMODULES.get(_in_pytorch(package), "").split()
        is_private = bool(listed) and last.startswith("_") and not last.endswith("__")
        is_known = last in listed or isinstance(sys.modules.get(package), MissingModule)
        return ModuleSpec(name, self, is_package=True) if is_known or is_private else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return MissingModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
