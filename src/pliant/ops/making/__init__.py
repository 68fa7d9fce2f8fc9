"""Ops that make tensors: from data, from a rule, or at random."""
