"""Code generators, one package for each kind of processor."""
