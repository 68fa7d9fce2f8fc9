"""The options and results of `checkpoint`. Its gradients are tested with autograd's."""

import collections

import pytest

import pliant
from pliant.utils.checkpoint import checkpoint


def test_pytorchs_options_do_not_reach_the_function():
    x = pliant.ones(1, requires_grad=True)
    options = {"use_reentrant": False, "determinism_check": "none", "debug": False, "early_stop": True}
    assert checkpoint(lambda x, **named: (x * 2, named), x, scale=3, **options)[1] == {"scale": 3}
    with pytest.raises(NotImplementedError, match="context_fn"):
        checkpoint(pliant.sin, x, context_fn=tuple)


def test_results_keep_their_containers():
    x = pliant.ones(1, requires_grad=True)
    result = checkpoint(lambda x: collections.defaultdict(list, first=(y := x * 3), again=y), x)
    assert result["first"] is result["again"] and result["absent"] == []
    result["first"].mul_(2).backward()
    assert x.grad.item() == 6


def test_a_write_to_results_that_share_memory_raises():
    whole, part = checkpoint(lambda x: (y := x.sin(), y[0]), pliant.ones(2, requires_grad=True))
    part.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        whole.sum().backward()
