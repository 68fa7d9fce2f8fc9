"""How the GPU runs a contraction: a block evaluates operand formulas into tiles, and its warps multiply those.

| File | Its job |
| --- | --- |
| `tiles.py` | Tiles in shared memory: filling one from a formula, and writing one out |
| `multipliers.py` | A warp's product of two tiles, on tensor cores where the operands allow that |
| `tasks.py` | Deal the tiles of all groups to blocks, even if only the GPU knows how many a group has |
| `products.py` | Plain products, dense and ragged, and their epilogues |
| `chains.py`, `sweeps.py` | Chains: which passes over the pairs they need, and the kernel that makes those |
| `tables.py` | A chain's small sums, without atomics |

No sum's order depends on timing, so results are repeatable.
"""

from collections.abc import Collection

from pliant.backends.cuda.contractions.chains import plan_chain
from pliant.backends.cuda.contractions.products import plan_product
from pliant.backends.cuda.frame import Plan
from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Buffer


def plan_contraction(step: Contraction, released: Collection[Buffer]) -> Plan:
    """The launches of any contraction. Nothing reads the buffers that are `released` after it."""
    return plan_product(step, released) if step.chain is None else plan_chain(step)
