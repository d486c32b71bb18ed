"""Tables without names, rows that sum others, and new files read as the training file was."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.data.tables.reading.table import TableOptions, read_inputs, read_table
from pyrobnn.errors import DataError


@pytest.fixture
def read(tmp_path):
    def read(content, target="y", **options):
        (tmp_path / "old.csv").write_bytes(content.encode(options.get("encoding", "utf-8")))
        return read_table(tmp_path / "old.csv", target, TableOptions(**options))

    return read


@pytest.fixture
def reread(read, tmp_path):
    def reread(old, new, target="y", **options):
        table = read(old, target, **options)
        learned = Preprocessing.learn(table.x, table.y, table.task)
        learned = dataclasses.replace(learned, reading=json.loads(json.dumps(table.reading)))
        (tmp_path / "new.csv").write_bytes(new.encode(options.get("encoding", "utf-8")))
        x, cells, _ = read_inputs(tmp_path / "new.csv", learned, TableOptions())
        return x.reindex(cells.index)

    return reread


@pytest.mark.parametrize(
    ("content", "target"),
    [
        ("3,1.5,26\n4,2.5,7\n9,0.5,8\n", "3"),
        ("M,3,0.5,15\nF,2,0.25,7\nM,4,0.75,9\n", "3"),
        ("a,x,yes\nb,x,no\na,z,yes\nb,z,no\n", "3"),
        ("1,,,2.5\n4,2,3,7\n9,1,2,8\n5,4,3,1\n", "4"),
        (",,3,2.5\n4,2,3,7\n9,1,2,8\n5,4,3,1\n", "4"),
        ("2024-01-31;1,5\n2024-02-01;2,5\n2024-02-02;0,5\n", "2"),
        ("Ann,Paris,no\nBob,Rome,yes\nCy,Oslo,no\n", "3"),
        ("1,2.5,\n3,4.5,\n5,1.5,\n", "2"),
        ("1 2 3\n4 5 6\n7 8 9\n", "3"),
    ],
)
def test_without_names_columns_are_numbered_and_every_row_is_used(read, content, target):
    table = read(content, target)
    names = table.reading["names"]
    assert names == [str(n + 1) for n in range(len(names))] and table.y.name == target
    assert list(table.y.index) == list(range(1, content.count("\n") + 1))


def test_a_value_of_the_first_row_is_no_name(read):
    with pytest.raises(DataError, match=r"no column '26'.*named 1 to 3"):
        read("3,1.5,26\n4,2.5,7\n9,0.5,8\n", "26")


@pytest.mark.parametrize("target", ["0.25", "2500"])
def test_no_number_of_the_first_row_is_a_name(read, target):
    with pytest.raises(DataError, match="named 1 to 3"):
        read("5.1,0.25,2500\n4.9,1.5,1500\n4.7,2.5,2100\n", target)


def test_a_position_in_a_table_with_names_is_explained(read):
    with pytest.raises(DataError, match=r"read as names: 'a', 'y'.*--no-header"):
        read("a,y\n1,2\n3,4\n", "2")


@pytest.mark.parametrize(
    ("content", "target"),
    [
        ('18.5   8\t"a b"\n15.5   6\t"c d"\n', "1"),
        ("18.5\t8\t1\n15.5\t\t6\t2\n", "1"),
        ("18,5 8,0 1,5\n15,5 6,0 2,5\n", "1"),
        ("# made by savetxt\n# y b c\n18.5 8 1\n15.5 6 2\n", "y"),
    ],
)
def test_numbers_between_any_white_space(read, content, target):
    table = read(content, target)
    assert list(table.y) == [18.5, 15.5] and list(table.x.iloc[:, 0]) == [8, 6]


def test_numbers_as_names(read):
    assert list(read("0,1,2\n0.5,1.5,2.5\n0.25,3.5,1.5\n", "2").y) == [2.5, 1.5]
    assert list(read("town,2019,2020\nA,5,7.5\nB,6,9.5\n", "2020").y) == [7.5, 9.5]
    open_ = "1,2,3\n5,1,70\n6,9,40\n"
    with pytest.raises(DataError, match="--header or --no-header"):
        read(open_, "3")
    assert list(read(open_, "3", header=True).y) == [70, 40]
    assert list(read(open_, "3", header=False).y) == [3, 70, 40]


@pytest.mark.parametrize(
    ("name", "target", "shape"),
    [
        ("abalone", "9", (4177, 8)),
        ("german", "21", (1000, 20)),
        ("adult-test", "15", (16281, 14)),
        ("daily-min-temperatures", "Temp", (3650, 1)),
    ],
)
def test_published_tables_are_read_whole(data_dir, name, target, shape):
    assert read_table(data_dir / f"tables/{name}.csv.gz", target, TableOptions()).x.shape == shape


def with_totals(label, grand, *, above=False, items=False, sizes=(4, 1, 6, 3)):
    random, parts, rows = np.random.default_rng(0), [], []
    for at, size in enumerate(sizes):
        part = pd.DataFrame({"year": 2020, "n": random.integers(1, 50, size)})
        part["y"] = random.uniform(-20, 90, size).round(2)
        part.insert(0, "what", [f"item {at}{n}" if items else f"town {at}" for n in range(size)])
        total = (
            part[["n", "y"]].sum().round(2).to_frame().T.assign(what=label.format(at), year=2020)
        )
        parts += [total, part] if above else [part, total]
        rows.append(part)
    rows = pd.concat(rows)
    parts += [rows[["n", "y"]].sum().round(2).to_frame().T.assign(what=grand)] if grand else []
    return pd.concat(parts)[["what", "year", "n", "y"]].to_csv(index=False), list(rows["y"])


@pytest.mark.parametrize("items", [False, True])
@pytest.mark.parametrize(
    ("label", "grand", "above"),
    [
        ("Subtotal", "Gesamt", False),
        ("小计", "", False),
        ("Summa", "Summa", False),
        ("Итого {}", "Всего", False),
        ("", "Σ", False),
        ("Région {}", "", True),
    ],
)
def test_rows_that_sum_others_are_left_out_in_any_language(read, label, grand, above, items):
    content, kept = with_totals(label, grand, above=above, items=items)
    table = read(content)
    assert list(table.y) == kept and any("Skipped as totals" in note for note in table.notes)


@pytest.mark.parametrize("last", ["Gesamt,57.5", "32,57.5", ",57.5", "Mittel,8.21"])
def test_a_last_row_of_sums_or_means_needs_no_column_of_labels(read, last):
    rows = "".join(f"{a},{y}\n" for a, y in zip("1839452", (3.5, 9, 2, 14, 8, 20, 1), strict=True))
    if last.startswith("Mittel"):
        rows, last = "".join(f"k,{line}\n" for line in rows.split()), "Mittel,4.57,8.21"
    assert len(read("k," * rows.startswith("k") + f"a,y\n{rows}{last}\n").y) == 7


def test_a_lone_subtotal_is_found_among_the_rows(read):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": ["a", "b"] * 20, "n": random.integers(1, 60, 40)})
    frame = frame.sort_values("kind", ignore_index=True).assign(y=random.uniform(1, 9, 40).round(2))
    frame.loc[24.5] = ["Somme", *frame.loc[18:24, ["n", "y"]].sum().round(2)]
    assert "Somme" not in set(read(frame.sort_index().to_csv(index=False)).x["kind"])


@pytest.mark.parametrize("carried", [False, True])
def test_some_subtotals_are_found_among_rows_that_all_have_names(read, carried):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"who": [f"p{n}" for n in range(20)], "n": random.integers(1, 60, 20)})
    kept = random.uniform(1, 90, 20).round(2)
    frame = frame.astype({"n": float}).assign(y=kept)
    rows = frame[["n", "y"]].copy()
    frame.loc[5.5] = ["Übertrag", *rows[:6].sum().round(2)]
    frame.loc[12.5] = ["Übertrag", *rows[0 if carried else 6 : 13].sum().round(2)]
    frame.loc[20] = ["Gesamt", *rows.sum().round(2)]
    frame.loc[21] = ["Mittel", *rows.mean().round(2)]
    assert list(read(frame.sort_index().to_csv(index=False)).y) == list(kept)


@pytest.mark.parametrize("place", ["last", "first", "sorted"])
@pytest.mark.parametrize(("label", "grand"), [("{} Ergebnis", "Gesamt"), ("合計", ""), ("", "Σ")])
def test_totals_of_categories_are_found_wherever_they_are_gathered(read, label, grand, place):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"town": random.choice(list("abc"), 30), "n": random.integers(1, 30, 30)})
    rows["y"] = random.uniform(5, 50, 30).round(2)
    sums = rows.groupby("town").sum().rename(index=label.format)
    sums = pd.concat([sums, sums.sum().to_frame(grand).T]) if grand else sums
    parts = [rows, sums.round(2).rename_axis("town").reset_index()]
    frame = pd.concat(parts[::-1] if place == "first" else parts)
    frame = frame.sort_values("town") if place == "sorted" else frame
    assert sorted(read(frame.to_csv(index=False)).y) == sorted(rows["y"])


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_add_up_by_chance_stay(read, seed):
    random, ids = np.random.default_rng(seed), [f"r{n}" for n in range(60)]
    for frame in (
        {"id": ids, "y": random.integers(0, 2, 60)},
        {"id": ids, "y": random.integers(-2, 3, 60)},
        {"id": ids, "a": np.arange(1, 61), "y": np.arange(1, 61) * 2},
        {"id": ids, "y": 2.0 ** np.arange(60).clip(0, 13 + seed)},
        {"id": ids, "y": random.normal(size=30).round(2).repeat(2)},
        {"kind": random.choice(list("abcdefgh"), 60), "y": random.poisson(1, 60)},
    ):
        assert len(read(pd.DataFrame(frame).to_csv(index=False)).y) == 60


@pytest.mark.parametrize("options", [{}, {"task": "classification"}])
def test_labels_that_are_equal_as_numbers_stay_apart(read, options):
    table = read("a,y\n" + "1,1.1\n2,1.10\n3,1.2\n" * 3, **options)
    assert table.task == "classification" and set(table.y) == {"1.1", "1.10", "1.2"}


def test_classes_keep_their_zeros_and_doubt_is_stated(read):
    rows = "a,y\n" + "1,01\n2,1\n3,2\n4,2.0\n" * 3
    assert set(read(rows.replace("2.0", "2"), task="classification").y) == {"01", "1", "2"}
    assert set(read(rows.replace("01", "1"), task="classification").y) == {1, 2}
    assert set(read("a;y\n" + "1;1,1\n2;1,10\n3;1,2\n" * 3).y) == {"1,1", "1,10", "1,2"}
    many = "a,y\n" + "".join(f"{n},1.{n % 40 + 1}\n" for n in range(120))
    assert any("1.1 and 1.10 are read as one" in note for note in read(many).notes)


GERMAN = "area;y\n1.200;12,31\n950;8,5\n2.400;20,1\n"
SHARES = "share,y\n40%,1.5\n25%,2.5\n"
DAYS = "day,y\n1/31/1955,1.5\n2/13/1961,2.5\n"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (GERMAN, "area\n1.200\n", [1200]),
        (GERMAN, "1.200\n", [1200]),
        ("area,y\n1200,1.5\n950,2.5\n", "area\n1,200\n", [1200]),
        ('town,y\n"Paris, TX",1.5\nRome,2.5\n', "town\nParis, TX\n", ["Paris, TX"]),
        ("k,y\nk,1.5\nj,2.5\n", "k\nk\nj\n", ["k", "j"]),
        (GERMAN, "area\n1,200\n7,5\n", [1.2, 7.5]),
        (GERMAN, "area,id\n1.200,a\n7.5,b\n", [1.2, 7.5]),
        ('area,y\n"1,200",1.5\n950,2.5\n', 'area,id\n"1,300",a\n', [1300]),
        (SHARES, "share\n30 %\n0\n", [0.3, 0]),
        (DAYS, "day\n3/4/57\n", [pd.Timestamp("1957-03-04")]),
        (
            "day,y\n31/01/2024,1.5\n13/02/2024,2\n",
            "day\n03/04/2024\n",
            [pd.Timestamp("2024-04-03")],
        ),
        (
            "town,y\nNew York,1.5\nSt Paul,2.5\n",
            "town\nnew york.\nSt Paul\n",
            ["New York", "St Paul"],
        ),
    ],
)
def test_new_cells_are_read_as_the_training_cells_were(reread, old, new, expected):
    assert reread(old, new).iloc[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (SHARES, "share\n40\n", "'40' in line 2, but the training table had the sign %"),
        ("share,y\n40,1.5\n25,2.5\n", "share\n40%\n", "had no sign"),
        ("cost,y\n$40,1.5\n$25,2.5\n", "cost\n40 €\n", r"had the sign \$"),
        (GERMAN, "area,id\n1.200,a\n", "--decimal"),
        (DAYS.replace("19", "20"), "day\n3/4/95\n", "1995 or 2095"),
        ("a,b,y\n1,2,3.5\n4,6,1.5\n", "1.5,2\n", "no line of names.*--no-header"),
        ("y,Y,a\n1,2,3.5\n4,6,1.5\n", "y,a\n1,2\n", "no column 'Y'"),
    ],
)
def test_new_cells_that_are_written_otherwise_are_refused(reread, old, new, message):
    with pytest.raises(DataError, match=message):
        reread(old, new)


def test_options_of_the_training_file_hold_for_new_ones(reread):
    old = "зона,y\nЕС,1.5\nСША,2.5\n"
    x = reread(old, "зона\nNA\nЕС\n", encoding="cp1251", category=["зона"])
    assert list(x["зона"]) == ["NA", "ЕС"]


def test_numbers_that_name_groups_are_read_as_numbers(reread):
    old = "subject,y\n" + "".join(f"{n % 6:03},{n}.5\n" for n in range(24))
    assert list(reread(old, "subject\n004\n5.0\n")["subject"]) == [4, 5]


def test_new_rows_without_names_may_lack_the_target(reread):
    old = "1.5,a,10\n2.5,b,20\n3.5,a,40\n"
    for new in ("9,b,30\n", "b,30\n"):
        assert reread(old, new, "1").to_dict("list") == {"2": ["b"], "3": [30]}
    with pytest.raises(DataError, match="4 columns and no names"):
        reread(old, "1,b,30,4\n", "1")
    with pytest.raises(DataError, match="last column is empty"):
        reread(old, "b,30,\n", "1")


def test_gaps_cost_no_row_or_column_of_a_file_without_names(reread):
    old = "1.5,2,3.5\n2.5,7,1.5\n4.5,3,9.5\n"
    x = reread(old, ",\n1,\n,\n", "3")
    assert x.fillna(0).to_dict("list") == {"1": [0, 1, 0], "2": [0, 0, 0]}


def test_every_new_row_keeps_its_place(reread):
    old = "grade,a,b,y\naverage,1,2,1.5\ngood,3,5,2.5\n"
    x = reread(old, "grade,a,b\ngood,1,2\n,,\n\ngood,2,4\ngood,,\naverage,3,6\ngood,,\n")
    assert list(x.index) == [2, 3, 5, 6, 7, 8]
    assert list(x["grade"].fillna("")) == ["good", "", "good", "good", "average", "good"]
    x = reread("a,b,y\n1,2,3.5\n4,6,1.5\n", "a,b\n1,2\naverage price,2\n")
    assert list(x["b"].fillna(0)) == [2, 0]
    assert list(reread("a,y\n1,2.5\n3,4\n", 'a\n1\n\n""\n2\n""\n').index) == [2, 3, 4, 5, 6]
