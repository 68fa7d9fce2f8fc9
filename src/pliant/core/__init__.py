"""Dtypes, `Tensor`, views and writes, the tape's node, and the dispatch of primitives to an interpreter."""
