"""Read a text file as paragraphs."""

import re
import textwrap
from pathlib import Path

# With more lines than this between blank ones, on average, a file is taken to have one paragraph a line.
_MOST_LINES = 20
_FEWEST_PARAGRAPHS = 2


class UnusableFile(Exception):
    """A file that there is nothing to learn from. The message is one line."""


def read_text(path: Path | None, encoding: str = "utf-8") -> str:
    """The text of a file, or without a file that of the Python language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n\n".join(topics.values())
    remedy = "name its encoding, as in --encoding cp1252 or --encoding utf-16, or save it as UTF-8 text"
    try:
        text = path.read_text(encoding)
    except OSError as error:
        raise UnusableFile(f"cannot read {path}: {error.strerror}; give the path of a text file") from None
    except LookupError:
        raise UnusableFile(f"there is no text encoding called {encoding!r}; try utf-8, cp1252 or utf-16") from None
    except UnicodeError as error:
        raise UnusableFile(f"{path} is binary, or is not {encoding} text ({error}); {remedy}") from None
    if "\0" in text:
        raise UnusableFile(f"{path} is binary, or is not {encoding} text (it has zero bytes); {remedy}")
    return text.removeprefix("\ufeff")


def split_paragraphs(text: str, by_line: bool = False) -> list[str]:
    """The passages between blank lines, or else the lines that are not blank, with single spaces between words."""
    lines = [line.strip() for line in text.splitlines()]
    blocks = lines if by_line else re.split(r"\n{2,}", "\n".join(lines))
    return [" ".join(block.split()) for block in blocks if block.strip()]


def read_paragraphs(path: Path | None, longest: int, encoding: str = "utf-8") -> list[str]:
    """The distinct paragraphs of a file. One of more than `longest` characters is cut between words."""
    text = read_text(path, encoding)
    blocks = split_paragraphs(text)
    if len(blocks) < _FEWEST_PARAGRAPHS or len(text.splitlines()) > _MOST_LINES * len(blocks):
        blocks = split_paragraphs(text, by_line=True)
    # Without repeats, no held-out paragraph is also trained on.
    paragraphs = list(dict.fromkeys(part for block in blocks for part in textwrap.wrap(block, longest)))
    if len(paragraphs) < _FEWEST_PARAGRAPHS:
        problem = "has only one paragraph" if paragraphs else "is empty"
        raise UnusableFile(f"{path} {problem}; give a text file with paragraphs to train on and to hold out")
    return paragraphs
