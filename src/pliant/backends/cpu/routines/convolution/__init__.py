"""Convolution and its two adjoints, each a matrix product in which one matrix is the unfolded image."""
