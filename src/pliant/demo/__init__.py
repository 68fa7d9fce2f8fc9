"""`python -m pliant.demo [FILE]`: train a small language model on the paragraphs of a text file."""
