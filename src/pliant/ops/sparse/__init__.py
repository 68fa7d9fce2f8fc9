"""Sparse tensors. Ops reach them through primitives, for which the modules here hold rules.

A CSR matrix is a jagged tensor of entries beside one of columns, so work along its rows is jagged work.
"""
