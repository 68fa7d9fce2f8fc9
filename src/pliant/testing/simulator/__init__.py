"""A GPU that is an interpreter of PTX, behind the same protocol as NVIDIA's driver.

`syntax` reads a module, `decoding` turns each instruction into a step by the rules in `arithmetic`, `conversions`,
`accesses` and `warps`, and `flow` orders the steps. `threads` runs each step for many threads at once, in NumPy.
`memory`, `races` and `traffic` watch every access. An instruction or a modifier with no rule is refused.
"""

from pliant.testing.simulator.driver import Report, Simulator, simulated_gpu
from pliant.testing.simulator.faults import Fault

__all__ = ["Fault", "Report", "Simulator", "simulated_gpu"]
