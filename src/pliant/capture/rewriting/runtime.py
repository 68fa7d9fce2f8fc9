"""Everything that rewritten code calls."""

from pliant.capture.region_values import NOTHING
from pliant.capture.rewriting.branches import both, branch, choose, either, truth
from pliant.capture.rewriting.calls import callee
from pliant.capture.rewriting.failures import catching, caught, message
from pliant.capture.rewriting.loops import comprehend, for_loop, while_loop
from pliant.capture.rewriting.operators import equal, indexable, is_in, is_not_in, not_equal
from pliant.capture.rewriting.replacements import plain
from pliant.sizes import sym_not

__all__ = [
    "NOTHING",
    "both",
    "branch",
    "callee",
    "catching",
    "caught",
    "choose",
    "comprehend",
    "either",
    "equal",
    "for_loop",
    "indexable",
    "is_in",
    "is_not_in",
    "message",
    "not_equal",
    "plain",
    "sym_not",
    "truth",
    "while_loop",
]
