"""`torch.compile(model, backend="pliant")`. PyTorch finds this through an entry point."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from pliant.capture.compiled import CompiledFunction


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[object], **hints: object
) -> Callable[..., object]:
    """Compile what PyTorch has captured. Its code is Python that calls PyTorch's functions, and is traced as any is."""
    # The code is written only when it is first asked for.
    graph.code  # noqa: B018
    compiled = CompiledFunction(graph.forward)
    # PyTorch passes the weights as arguments, and kernels that know their shapes are faster.
    weights = (position for position, each in enumerate(example_inputs) if isinstance(each, torch.nn.Parameter))
    compiled._lessons.fixed_arguments = frozenset(weights)
    return compiled
