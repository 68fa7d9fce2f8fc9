"""Dtypes, `Tensor`, views, the tape's node, and the dispatch of primitives to an interpreter."""
