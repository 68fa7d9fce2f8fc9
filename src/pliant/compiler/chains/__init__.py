"""Find the products whose results need never be stored, and make chains of them: attention, however it is written.

Assumes freshly lowered steps without dead stores. Starting from a product, the pass follows every value that has an
element for each pair of a row and a column. If all of them end in totals along a row, in further products, or in small
sums, it drops the steps that store them. Each run of such ends becomes one chained contraction, which computes the
products again. Nothing here knows a softmax or a derivative, so a backward pass is found just as a forward pass is.

| File | Its job |
| --- | --- |
| `pairs.py` | The domain, dense or ragged, and any formula of the program restated in its variables |
| `ends.py` | Follow a product's readers to their ends |
| `sweeps.py` | Group the ends into contractions, and put those among the other steps |
| `bands.py` | Prove which columns a mask lets a contraction skip |
"""

from pliant.compiler.chains.sweeps import form_chains

__all__ = ["form_chains"]
