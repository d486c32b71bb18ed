import csv
import gzip
import importlib.util
import io
from datetime import date

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.data.tables.reading.grids import csv_text
from pyrobnn.data.tables.reading.table import TableOptions, read_inputs, read_table
from pyrobnn.errors import DataError, PyroBNNError

CLEAN = """\
city,day,size,price
Köln,2024-01-31,1250.5,-3.25
Oslo,2024-02-01,80,4.5
Köln,2024-02-03,0.125,7
"""
EXPECTED = {
    "city": ["Köln", "Oslo", "Köln"],
    "day": list(pd.to_datetime(["2024-01-31", "2024-02-01", "2024-02-03"])),
    "size": [1250.5, 80, 0.125],
    "price": [-3.25, 4.5, 7],
}
GERMAN = """\
city;day;size;price
Köln;31.01.2024;1.250,5;-3,25 €
Oslo;01.02.2024;80;4,50 €
Köln;03.02.2024;0,125;7 €
"""
AMERICAN = """\
"city", "day", "size", "price"
"Köln" ,1/31/24,"1,250.50",($3.25)
 Oslo,2/1/24,'80,$4.50
KÖLN,"Feb 3, 2024",０.１２５,$7
"""
SAVED = {
    "clean": CLEAN.encode(),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "unmarked utf-16": CLEAN.encode("utf-16-be"),
    "spaces": CLEAN.replace(",", "   ").encode(),
    "separator hint": ("sep=|\n" + CLEAN.replace(",", "|")).encode(),
    "german": GERMAN.encode("cp1252"),
    "american": AMERICAN.encode(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "titles": ("price,,,\nExported:,today,,\n,,,\n" + CLEAN).encode(),
    "empty rows": CLEAN.replace("\n", ",,\n\n").encode(),
    "footers": (CLEAN + "Total,,1330.625,8.25\nSource: a survey\n").encode(),
    "repeated names": CLEAN.replace("Oslo", "city,day,size,price\nOslo").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, target="price", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, target, TableOptions(**options))

    return read


def columns(table):
    return table.x.join(table.y).to_dict("list")


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_reads_the_same(read, name):
    assert columns(read(SAVED[name], " PRICE")) == EXPECTED


def test_the_unusual_is_stated(read):
    notes = " ".join(read(SAVED["german"]).notes)
    for fact in ("windows-1252", "semicolons", "day/month/year", "decimal mark in 'size', 'price'"):
        assert fact in notes
    notes = " ".join(read(SAVED["footers"]).notes)
    assert "totals: line 5." in notes and "names: line 6." in notes


def test_xlsx_is_read_from_the_sheet_with_the_target(read):
    pytest.importorskip("openpyxl")
    book = io.BytesIO()
    with pd.ExcelWriter(book) as writer:
        pd.DataFrame({"about": ["a", "b"]}).to_excel(writer, sheet_name="cover")
        pd.DataFrame(EXPECTED).to_excel(writer, sheet_name="rows", index=False, startrow=2)
    table = read(book.getvalue())
    assert columns(table) == EXPECTED and "only 'rows'" in table.notes[0]


def test_a_cell_may_be_very_long(read):
    table = read(f"note,price\nshort,1.5\n{'long' * 10**6},2.5\nshort,4\n")
    assert list(table.x["note"].str.len()) == [5, 4 * 10**6, 5]


def test_parquet(read):
    pytest.importorskip("pyarrow")
    assert columns(read(pd.DataFrame(EXPECTED).set_index("day").to_parquet())) == EXPECTED
    mixed = pd.DataFrame({"text": ["1,5", "2,5"], "price": [1.234, 5.678]})
    assert columns(read(mixed.to_parquet())) == {"text": [1.5, 2.5], "price": [1.234, 5.678]}


def test_a_missing_library_is_named(read, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(DataError, match="pip install openpyxl"):
        read(b"PK\3\4")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,price\n", "no rows below"),
        ("1,2\n3,4\n", "no column 'price'.*named 1 to 2.*--header"),
        ("a,prize\n1,2\n", "no column 'price'. Did you mean 'prize'"),
        ("a,a,price\n1,2,3\n", "'a' twice"),
        ("a,price\n1,2\n1,5,3\n4,5\n", "Line 3 has 3 cells"),
        ('a,price\n1,2\n"3,4\n5,6\n', "quotation mark from line 3"),
        ("a,price\n1,2\n\n3 kg,4\n5,6\n", "'a' has '3 kg' in line 4"),
        ("a,b,price\nm²,,$\n1,2,3\n4,5,6\n", "'m²' in line 2.*units"),
        ("a,price\n2024-01-31,1\n2024-02-01,2\n45324,3\n", "'45324' in line 4.*not a date"),
        ("a,price\n1,2\n1e999,4\n", "'1e999' in line 3"),
        ("a,price\n$1,2\n€3,4\n", "mixes currencies"),
        ("a;price\n1,5;2\n2,5;3\n3.5;4\n", "'3.5' in line 4"),
        ("a,price\n2024-01-31,1\n2024-02-31,2\n", "'2024-02-31' in line 3"),
        ("a,price\n31/01/2024,1\n01/31/2024,2\n", "'31/01/2024' in line 2"),
        ("a,price\n20,1\n21%,2\n", "'20' in line 2.*per cent"),
        ("born,price\n1/13/85,1\n1/13/55,2\n", "'1/13/55' in line 3.*1955 or 2055"),
        ('a,b,price\n"x\ny",1,2\nz,?!,3\nz,4,5\n', "'b' has '\\?!' in line 4"),
        ('a,price\nx,2\n"y,4\nx,6\n"z,7\nx,8\n', "quotation mark from line 3"),
        (pd.DataFrame({"price": []}).to_parquet(), "empty"),
        (b"PAR1", "Cannot read"),
        ("a,price\n1,2024-01-01\n2,2024-01-02\n", "holds dates"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:30], "Cannot read"),
        (b"\xd0\xcf\x11\xe0\x00\x01\x02", "Save it as CSV"),
    ],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(DataError, match=f"table.csv: .*{message}"):
        read(content)


def test_what_is_ambiguous_needs_an_option(read):
    for content in ('a,price\n"1,234",1\n5,2\n', "a;price\n1.234;1\n5;2\n"):
        with pytest.raises(DataError, match=r"line 2, which could be.*--decimal"):
            read(content)
        assert {read(content, decimal=mark).x.iloc[0, 0] for mark in ".,"} == {1.234, 1234}
    assert read("a;price\n1.234;1,5\n5;2\n").x.iloc[0, 0] == 1234
    dates = "a,price\n01/02/2024,1\n03/04/2024,2\n"
    with pytest.raises(DataError, match="--dates"):
        read(dates)
    assert [read(dates, dates=order).x.iloc[0, 0].month for order in ("dmy", "mdy")] == [2, 1]


def test_options_for_columns_and_encodings(read):
    content = "зона,код,шум,price\nNA,1,x,1\nEU,2,1,2\nEU,2,2,3\n".encode("cp1251")
    table = read(content, encoding="cp1251", category=["зона", "код"], ignore=["шум"])
    assert table.x.to_dict("list") == {"зона": ["NA", "EU", "EU"], "код": ["1", "2", "2"]}


def test_gaps_are_dropped_or_kept_for_filling(read):
    content = "a,price\n1,2.5\n,3\n4,\n5,6\n"
    dropped, filled = read(content, missing="drop"), read(content)
    assert list(dropped.x.index) == [2, 5] and list(filled.x.index) == [2, 3, 5]
    assert "1 of 3 rows have a gap in 'a', the first in line 3. They are dropped." in dropped.notes
    with pytest.raises(DataError, match=r"'price' has no value in line 4.*--missing"):
        read(content, missing="error")


@pytest.mark.parametrize(
    ("values", "task", "hint"),
    [
        ([0.5, 1.5, 2], "regression", False),
        (["cat", "dog"], "classification", False),
        ([-1, 1], "classification", False),
        ([0, 1, 2], "classification", True),
        ([3, 4, 5, 6, 7, 8], "regression", True),
        (range(30), "regression", False),
    ],
)
def test_the_task_is_inferred_and_doubt_is_stated(read, values, task, hint):
    table = read("a,price\n" + "".join(f"1,{value}\n" for value in values) * 2)
    assert table.task == task and ("--task" in table.notes[-1]) == hint


def test_numbers_that_could_be_dates_are_pointed_out(read):
    notes = read("sold,price\n45324,1.5\n45330,45000\n44001,60000\n").notes
    assert [note.split("'")[1] for note in notes if "day counts" in note] == ["sold"]


@pytest.mark.parametrize(
    "cells",
    [
        ("45292", "45323", "45352"),
        ("20240101", "20240201", "20240301"),
        ("2024-01", "2024-02", "2024-03"),
        ("01/2024", "02/2024", "03/2024"),
        ("Jan-24", "Feb-24", "Mar-24"),
        ("Jan 2024", "February 2024", "Mar-2024"),
        ("2024-01-01T01:00+01:00", "31 Jan 2024 11:00 PM -01:00", "2024/03/01 00:00"),
    ],
)
def test_dates_as_day_counts_months_and_times(read, cells):
    table = read("Sold on,price\n" + "".join(f"{cell},1.5\n" for cell in cells))
    assert list(table.x["Sold on"]) == list(pd.date_range("2024-01-01", periods=3, freq="MS"))


def test_quarters_are_dates(read):
    table = read("when,price\n2023Q4,1.5\n2024-Q1,2\nQ2 2024,3\n")
    assert list(table.x["when"]) == list(pd.date_range("2023-10-01", periods=3, freq="QS"))


def test_beside_the_last_century_two_digits_name_no_future_year(read):
    year = (date.today().year + 2) % 100
    assert read(f"due,price\n1/13/20,1.5\n1/13/{year},2\n").x["due"].max().year == 2000 + year
    with pytest.raises(DataError, match=f"19{year} or 20{year}"):
        read(f"born,price\n1/13/85,1.5\n1/13/{year},2\n")


def test_a_given_task_must_suit_the_target(read):
    assert read("a,price\n1,3\n2,5\n3,8\n", task="classification").task == "classification"
    with pytest.raises(DataError, match="line 2 has 'low'"):
        read("a,price\n1,low\n2,high\n", task="regression")
    with pytest.raises(DataError, match="too many for classes"):
        read("a,price\n" + "".join(f"1,{n}.5\n" for n in range(30)), task="classification")


def test_rows_to_predict_are_read_as_in_training(read, tmp_path):
    table = read("Zone,size,price\n01,1,1\nB,2,2\nNA,3,4\n", category=["zone"])
    learned = Preprocessing.learn(table.x, table.y, "regression")
    (tmp_path / "new.csv").write_text("price,SIZE,zone\nunknown,3,NA\n,1,01\n")
    x, cells, _ = read_inputs(tmp_path / "new.csv", learned, TableOptions())
    assert learned.inputs(x).tolist() == learned.inputs(table.x)[[2, 0]].tolist()
    assert list(cells["price"]) == ["unknown", ""]


def test_written_text_cannot_run_as_a_formula(read):
    names = ["=1+1", "@SUM(A1)", "-cmd", "+x", "plain"]
    text = csv_text(pd.DataFrame({"=name": names, "price": [-1.5, 2, 3, 4, 5], "n": "-2"}))
    rows = list(csv.reader(io.StringIO(text)))
    assert [row[0] for row in rows] == ["'=name", "'=1+1", "'@SUM(A1)", "'-cmd", "'+x", "plain"]
    assert rows[1][1:] == ["-1.5", "-2"]
    assert list(read(text).x["=name"]) == names


def test_a_last_value_that_happens_to_sum_the_others_stays(read):
    rows = "".join(f"{2**at},{at % 3}\n" for at in range(24))
    assert len(read("cells,price\n" + rows).y) == 24


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.tuples(*[st.floats(-1e12, 1e12)] * 2), min_size=2, max_size=6),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_numbers_survive_any_dialect(tmp_path_factory, rows, separator, decimal, encoding):
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    frame = pd.DataFrame([(0.5, 0.5), *rows], columns=["a", "b"])
    frame.to_csv(path, sep=separator, decimal=decimal, encoding=encoding, index=False)
    assert columns(read_table(path, "b", TableOptions())) == frame.to_dict("list")


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.text('ab10,,;\n\n"./-:( %', max_size=30), st.sampled_from(["", "a,b\n1,2\n3,4\n"]))
def test_any_text_is_read_or_refused_with_our_error(tmp_path_factory, text, start):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(start + text)
    try:
        table = read_table(path, "b", TableOptions())
    except PyroBNNError as error:
        assert str(path) in str(error)
    else:
        assert len(table.x) == len(table.y) >= 2 and table.y.notna().all()
