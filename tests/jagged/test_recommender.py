"""The recommender example learns, scores as its definitions say, and reads or refuses users' files."""

import math
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pliant

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recommender.py"))
RATINGS = "userId,movieId,timestamp\nZoë,b,2024-01-03\nZoë,NA,2024-01-01\nAl,c,2024-01-01\nZoë,c,2024-01-02\n"


def read(path, encoding):
    histories, items = EXAMPLE["histories_of"](
        EXAMPLE["read_table"](path, ["userId", "movieId", "timestamp"], encoding)
    )
    return [history.tolist() for history in histories], items


def test_it_learns_an_order_that_popularity_cannot_see(tmp_path, capsys):
    rng = np.random.default_rng(0)
    walks = [(rng.integers(100) + np.arange(rng.integers(4, 30))) % 100 for _ in range(200)]
    rows = [(user, item, time) for user, walk in enumerate(walks) for time, item in enumerate(walk)]
    pd.DataFrame(rows, columns=["who", "movieId", "timestamp"]).to_parquet(tmp_path / "ratings.parquet")
    results = EXAMPLE["main"]([str(tmp_path / "ratings.parquet"), "--user", "who", "--epochs", "8", "--reach", "16"])
    assert results["HSTU"][0] > 0.9 > 0.3 > results["popularity"][0]
    assert capsys.readouterr().err.endswith("compiles 1\n")


def test_ranks_leave_out_earlier_items():
    scores = -pliant.arange(20.0)
    histories = [np.array([0, 1, 4]), np.array([5, 6, 0]), np.array([0, 1, 12])]
    hit_rate, ndcg = EXAMPLE["evaluate"](lambda earlier: scores.expand(3, 20), histories, 20)
    assert (hit_rate, ndcg) == pytest.approx((2 / 3, (1 / math.log2(4) + 1) / 3))


FORMS = {
    "plain": RATINGS,
    "semicolons": "\ufeff" + RATINGS.replace(",", ";").replace("\n", "\r\n"),
    "tabs and carriage returns": RATINGS.replace(",", "\t").replace("\n", "\r"),
    "full-width digits": RATINGS.replace("2024", "\uff12\uff10\uff12\uff14", 1),
    "sep line": "sep=;\n" + RATINGS.replace(",", ";"),
    "title": 'Ratings by userId movieId timestamp\n"Exported, 2024",,\n\n' + RATINGS,
    "empty rows and columns": ",,,,\n" + "".join(f",{line},\n,,,,\n" for line in RATINGS.splitlines()),
    "typed": RATINGS.replace("userId,movieId", "User ID,MOVIE_ID").replace(",", ", ").replace("Al", '"Al, Jr"'),
    "months": re.sub(r"2024-01-0(\d)", r"\1 Jan 2024", RATINGS).replace("3 Jan", "1 Feb"),
    "joined": RATINGS.replace("Al,", "\ufeffuserId,movieId,timestamp\nAl,"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_csv_files(form, encoding, tmp_path):
    (tmp_path / "ratings.csv").write_bytes(FORMS[form].encode(encoding))
    assert read(tmp_path / "ratings.csv", encoding) == ([[0, 2, 1]], 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RATINGS.replace("movieId", "film"), "no column 'movieId' among .'userId', 'film'.*--item"),
        (RATINGS.replace("timestamp", "timestamp,userId"), "second column 'userId'"),
        (RATINGS.replace("2024-01-02", "01/02/2024"), "line 5 has the timestamp '01/02/2024'"),
        (RATINGS.replace("Al", ""), "line 4 has no userId"),
        (RATINGS.replace("Al", "n/a"), "line 4 has the userId 'n/a'; fill it in"),
        (RATINGS.replace("Al", "Al, Jr"), "line 4: it has more cells"),
        (RATINGS.replace("Al", '"Al'), "line 4: unexpected end of data"),
        (RATINGS.replace("Al", "1.23457E+11"), "line 4 .* a spreadsheet has rounded it"),
        (RATINGS + "Total,4,2024-01-04\n", "line 6 has the userId 'Total'"),
        ("userId;movieId;timestamp\n1;1;999\n1;2;1.000\n", "line 3 .* may mark thousands"),
        (RATINGS.replace("ë", "\udceb"), "not utf-8 text.*--encoding cp1252"),
        ("userId,movieId,timestamp\n", "no user has three ratings"),
        ("", "is empty"),
    ],
)
def test_faults_in_a_file_are_named(text, message, tmp_path):
    (tmp_path / "ratings.csv").write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(SystemExit, match=message):
        EXAMPLE["main"]([str(tmp_path / "ratings.csv")])
