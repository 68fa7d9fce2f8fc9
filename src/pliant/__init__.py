"""Pliant: deep learning on data whose size is not known in advance."""
