"""Read a text file as paragraphs."""

import re
import textwrap
from pathlib import Path

import charset_normalizer

# With more lines than this between blank ones, on average, a file is taken to have one paragraph a line.
_MOST_LINES = 20
_FEWEST_PARAGRAPHS = 2


class UnusableFile(Exception):
    """A file that there is nothing to learn from. The message is one line."""


def read_text(path: Path | None) -> str:
    """The text of a file in any common encoding, or without a file that of the Python language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n\n".join(topics.values())
    try:
        decoded = charset_normalizer.from_path(path).best()
    except OSError as error:
        raise UnusableFile(f"cannot read {path}: {error.strerror}; give the path of a text file") from None
    if decoded is None or "\0" in str(decoded):
        raise UnusableFile(f"{path} is a binary file; give a plain text file")
    return str(decoded).lstrip("\ufeff")


def read_paragraphs(path: Path | None, longest: int) -> list[str]:
    """The distinct paragraphs of a file. One of more than `longest` characters is cut between words."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    blocks = [block for block in re.split(r"\n{2,}", "\n".join(lines)) if block.strip()]
    if len(blocks) < _FEWEST_PARAGRAPHS or len(lines) > _MOST_LINES * len(blocks):
        blocks = lines
    # Without repeats, no held-out paragraph is also trained on.
    paragraphs = list(
        dict.fromkeys(part for block in blocks for part in textwrap.wrap(" ".join(block.split()), longest))
    )
    if len(paragraphs) < _FEWEST_PARAGRAPHS:
        problem = "has only one paragraph" if paragraphs else "is empty"
        raise UnusableFile(f"{path} {problem}; give a text file with paragraphs to train on and to hold out")
    return paragraphs
