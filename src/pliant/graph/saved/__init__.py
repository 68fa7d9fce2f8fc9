"""Graphs in files: their encoding, and what it takes to run one that no tracer made."""
