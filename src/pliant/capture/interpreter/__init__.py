"""Runs Python's bytecode on symbolic tensors, and sends every load, store and call through the access log."""
