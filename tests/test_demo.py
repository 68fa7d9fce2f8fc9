import re
import subprocess
import sys

import numpy as np
import pytest

from pliant.demo.corpus import UnusableFile, read_paragraphs

PARAGRAPHS = [
    "The café on the corner opens at nine, and closes when the bread runs out.",
    "Nobody in the street could remember a naïve customer who came after noon.",
    "“Come earlier tomorrow,” the baker says, and goes back to the ovens.",
]
WRAPPED = "\n\n".join(paragraph.replace(", ", ",\n") for paragraph in PARAGRAPHS) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        WRAPPED.encode(),
        WRAPPED.encode("utf-8-sig"),
        WRAPPED.replace("\n", "\r\n").encode(),
        WRAPPED.replace("\n", "\r").encode(),
        WRAPPED.replace("\n\n", "\n \t\n\n").encode(),
        "\n".join(PARAGRAPHS).encode(),
        ("\r\n".join(PARAGRAPHS) + "\r\n\r\n").encode(),
    ],
    ids=["plain", "bom", "crlf", "cr", "blank-lines-with-spaces", "one-a-line", "one-a-line-crlf"],
)
def test_every_way_of_saving_gives_the_same_paragraphs(tmp_path, content):
    (tmp_path / "text.txt").write_bytes(content)
    assert read_paragraphs(tmp_path / "text.txt", 512) == PARAGRAPHS


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding):
    (tmp_path / "text.txt").write_text(WRAPPED, encoding)
    with pytest.raises(UnusableFile, match=r"not utf-8 text.*--encoding"):
        read_paragraphs(tmp_path / "text.txt", 512)
    assert read_paragraphs(tmp_path / "text.txt", 512, encoding) == PARAGRAPHS
    with pytest.raises(UnusableFile, match="no text encoding called 'zip'"):
        read_paragraphs(tmp_path / "text.txt", 512, "zip")


def test_a_long_paragraph_is_cut_and_nothing_is_lost(tmp_path):
    text = " ".join(f"word{number}" for number in range(100))
    (tmp_path / "text.txt").write_text(text)
    paragraphs = read_paragraphs(tmp_path / "text.txt", 50)
    assert max(map(len, paragraphs)) <= 50
    assert " ".join(paragraphs) == text


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (b" \r\n\r\n", "is empty"),
        (b"Hello.", "only one paragraph"),
        (np.random.default_rng(0).bytes(5000), "binary"),
        (bytes(5000), "binary"),
        (np.arange(3000).tobytes(), "binary"),
    ],
    ids=["empty", "blank", "short", "random", "zeros", "integers"],
)
def test_an_unusable_file_is_refused(tmp_path, content, complaint):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(UnusableFile, match=complaint):
        read_paragraphs(tmp_path / "text.txt", 512)


def demo(*arguments):
    return subprocess.run([sys.executable, "-m", "pliant.demo", *arguments], capture_output=True, text=True)


def test_a_missing_file_gets_one_line(tmp_path):
    result = demo(str(tmp_path / "missing.txt"))
    assert result.returncode == 1
    assert re.fullmatch(r"pliant.demo: cannot read .*missing.txt: No such file or directory; .*\n", result.stderr)


def test_the_demo_beats_its_baseline_with_one_compile(tmp_path):
    # So short a text ends training by the number of passes, whatever the machine's speed.
    (tmp_path / "text.txt").write_text("\n\n".join(read_paragraphs(None, 200)[:100]), encoding="utf-8")
    result = demo(str(tmp_path / "text.txt"), "--seconds", "100000")
    assert result.returncode == 0, result.stderr
    loss, baseline = map(float, re.search(r"loss +([\d.]+) .* baseline ([\d.]+)", result.stdout).groups())
    assert loss < baseline
    assert re.search(r"^compiles +1$", result.stdout, re.MULTILINE)
    assert int(re.search(r"batch shapes +(\d+)", result.stdout)[1]) > 100
