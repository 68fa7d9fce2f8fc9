"""From Python to graphs: guards, variants, source rewriting and lazy mode."""
