"""Other paths for modules, so that PyTorch's import statements work. A real module of the same path comes first."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

COVERAGE_NOTE = "docs/coverage.md lists which of PyTorch's names Pliant has"

# Both sides are relative to `pliant`.
ALIASES = {
    "_dynamo": "compat.dynamo",
    "_dynamo.config": "compat.compiler_switches",
    "_inductor": "compat.dynamo",
    "_inductor.config": "compat.compiler_switches",
    "accelerator": "compat.accelerator",
    "amp": "compat.amp",
    "amp.autocast_mode": "compat.amp",
    "amp.grad_scaler": "compat.grad_scaler",
    "backends.cudnn": "compat.cudnn_switches",
    "backends.mps": "compat.accelerator",
    "compiler": "compat.compiler",
    "compiler.config": "compat.compiler_switches",
    "cpu": "compat.cpu",
    "cpu.amp": "compat.cpu_amp",
    "cuda": "compat.cuda",
    "cuda.amp": "compat.cuda_amp",
    "cuda.amp.autocast_mode": "compat.cuda_amp",
    "cuda.amp.grad_scaler": "compat.cuda_amp",
    "mps": "compat.accelerator",
    "multiprocessing": "compat.multiprocessing",
    "nn.modules.batchnorm": "nn.modules.batch_norm",
    "nn.modules.conv": "nn.modules.convolution",
    "nn.modules.flatten": "nn.modules.rearranging",
    "nn.modules.fold": "nn.modules.rearranging",
    "nn.modules.instancenorm": "nn.modules.batch_norm",
    "nn.modules.pixelshuffle": "nn.modules.rearranging",
    "nn.modules.rnn": "nn.modules.recurrent",
    "nn.modules.sparse": "nn.modules.embedding",
    "nn.modules.upsampling": "nn.modules.rearranging",
    "nn.modules.utils": "compat.module_utils",
    "nn.utils.stateless": "func.modules",
    "nn.modules.channelshuffle": "nn.modules.rearranging",
    "nn.utils.convert_parameters": "nn.utils.vectors",
    "optim.adamax": "optim.adam_variants",
    "optim.adamw": "optim.adam",
    "optim.nadam": "optim.adam_variants",
    "optim.radam": "optim.adam_variants",
    "optim.sparse_adam": "optim.adam_variants",
    "random": "compat.random",
    "serialization": "utils.serialization",
    "utils.dlpack": "ops.making.dlpack",
    "version": "compat.version",
    "xpu": "compat.accelerator",
}

# PyTorch has a module for each distribution.
_DISTRIBUTIONS = {
    "composite": "independent mixture_same_family transformed_distribution",
    "discrete": "bernoulli binomial categorical geometric multinomial negative_binomial one_hot_categorical poisson",
    "distribution": "exp_family",
    "half_line": """chi2 exponential fishersnedecor gamma half_cauchy half_normal inverse_gamma log_normal pareto
        weibull""",
    "multivariate": "lkj_cholesky lowrank_multivariate_normal multivariate_normal wishart",
    "real_line": "cauchy generalized_pareto gumbel laplace normal studentT uniform von_mises",
    "shares": "beta continuous_bernoulli dirichlet kumaraswamy logistic_normal relaxed_bernoulli relaxed_categorical",
}
ALIASES |= {
    f"distributions.{theirs}": f"distributions.{ours}"
    for ours, paths in _DISTRIBUTIONS.items()
    for theirs in paths.split()
}

# Under `pliant.run`, the missing modules that a program may reach without importing them.
stand_ins: set[str] = set()


class AliasFinder:
    """An entry of `sys.meta_path` that serves a path with the very module that `target_of` names for it."""

    def __init__(self, target_of: Callable[[str], str | None]) -> None:
        self.target_of = target_of

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return None if self.target_of(name) is None else ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Returning the module from `create_module` would let the import system overwrite its `__spec__`.
        sys.modules[module.__name__] = importlib.import_module(str(self.target_of(module.__name__)))


def _target_of(name: str) -> str | None:
    root, _, path = name.partition(".")
    return f"pliant.{ALIASES[path]}" if root == "pliant" and path in ALIASES else None


def aliased_submodule(package: str, name: str) -> ModuleType:
    """What the `__getattr__` of a package ends with."""
    if _target_of(f"{package}.{name}") is None and f"{package}.{name}" not in stand_ins:
        raise AttributeError(f"module {package!r} has no attribute {name!r}; {COVERAGE_NOTE}")
    return importlib.import_module(f"{package}.{name}")


sys.meta_path.append(AliasFinder(_target_of))
