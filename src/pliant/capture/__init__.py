"""From Python to graphs: guards, variants, source rewriting and lazy mode."""

from pliant.capture.compiled import RecompileWarning, compile

__all__ = ["RecompileWarning", "compile"]
