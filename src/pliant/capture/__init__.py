"""Python to graph: guards, variants, source rewriting and lazy mode."""
