"""Rewrite Python source so that control flow on tensors and symbolic numbers is captured instead of decided.

Before a function runs, `source` finds its syntax tree, `jumps` turns `break`, `continue` and `return` into flags with
the help of `liveness`, and `transform` turns each branch and loop into closures that are handed to `runtime`.

While it runs, a static condition just calls one closure. For a symbolic one, `branches` and `loops` trace the closures
as regions. `region_state` tells them which variables, attributes and items the closures changed, and undoes that.
`lists`, `iterables`, `operators` and `replacements` keep lists, ranges and built-in functions symbolic.
"""

from pliant.capture.rewriting.calls import rewrite

__all__ = ["rewrite"]
