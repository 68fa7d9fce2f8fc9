"""Large uncompiled calls of an op, run as machine code that is made from its one definition."""
