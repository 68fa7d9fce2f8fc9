"""Turns Python's branches and loops on symbolic values into regions of the graph."""
