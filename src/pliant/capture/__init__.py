"""From Python to graphs: the programs of `compile`, their guards and variants, and lazy mode."""
