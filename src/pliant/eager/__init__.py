"""Large uncompiled calls of an op, run as machine code that is made from its one definition."""


class CompilerFaultWarning(RuntimeWarning):
    """The compiler failed on a valid call of an op. The op's plain definition gave the result instead."""
