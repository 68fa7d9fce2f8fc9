"""Attention over jagged rows, `forward` and `backward`, without ever storing the scores."""
