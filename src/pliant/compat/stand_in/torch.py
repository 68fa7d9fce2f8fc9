"""What `import torch` finds under `pliant.run`. It makes `torch` and its submodules other names for Pliant's.

It is a file on `sys.path`, because `multiprocessing` hands that list, and nothing else of the import system, to the
processes that it starts afresh.
"""

import importlib.util
import sys
from types import ModuleType

import pliant
from pliant._aliases import AliasFinder, stand_ins
from pliant.compat.missing_modules import MEMBERS, MissingModuleFinder
from pliant.compat.version import PyTorchVersion


def _own_path(name: str) -> str | None:
    """The path of the module of Pliant that stands for one of PyTorch's."""
    root, dot, rest = name.partition(".")
    own = f"pliant{dot}{rest}"
    return own if root == "torch" and (own in sys.modules or importlib.util.find_spec(own)) else None


class _StandInFinder(AliasFinder):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        name, own = module.__name__, sys.modules[module.__name__]
        # PyTorch has packages where Pliant has plain modules, and only what has a path is searched for submodules.
        vars(own).setdefault("__path__", [])
        # Importing a submodule by its second name would again replace a function of that name, as `weight_norm` is.
        for attribute, value in vars(own).copy().items():
            if callable(value) and (submodule := sys.modules.get(f"{own.__name__}.{attribute}")):
                sys.modules[f"{name}.{attribute}"] = submodule


sys.meta_path.insert(0, _StandInFinder(_own_path))
sys.meta_path.append(MissingModuleFinder())
stand_ins.update(path.replace("torch", "pliant", 1) for path in MEMBERS)
# Programs choose their code by it, and should choose that for the PyTorch whose names Pliant has.
pliant.__version__ = PyTorchVersion("2.13.0+pliant")
sys.modules[__name__] = pliant
