"""Products, linear systems and factorizations."""
