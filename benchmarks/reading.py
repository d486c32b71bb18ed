"""Time and memory of reading a table, against `pandas.read_csv` with the right options.

    python benchmarks/reading.py [ROWS]

Each reading runs in a fresh process, after its imports. Time is CPU time, the least of three
runs. Memory is the peak resident set, and its growth during the reading; it needs Linux.
"""

import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from pyrobnn.data.tables.reading.table import TableOptions, read_table


def write(name: str, rows: int, path: Path) -> dict:
    """Write a table of twelve columns, and return the options that pandas needs for it."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 12))).add_prefix("x")
    if name == "labels":
        frame = frame.assign(
            **{f"x{n}": random.choice(["a b", "cc", "dd"], rows) for n in range(11)}
        )
    elif name != "floats":
        frame = frame.round(4).assign(
            x0=pd.date_range("2000-01-01", periods=rows, freq="h"),
            x1=random.choice(["north", "south", "east", "west"], rows),
            x2=random.integers(0, 1000, rows),
            x3=frame["x3"].round(2).mask(random.random(rows) < 0.05),
            x4=[f"order {n}" for n in range(rows)],
        )
    dialect = {"sep": ";", "decimal": ","} if name == "German" else {}
    form = "%d.%m.%Y %H:%M" if name == "German" else "%Y-%m-%d %H:%M"
    frame.to_csv(path, index=False, date_format=form, **dialect)
    has_dates = frame["x0"].dtype.kind == "M"
    return dialect | ({"parse_dates": ["x0"], "date_format": form} if has_dates else {})


def measure(path: Path, options: dict | None) -> tuple[float, float, float]:
    """Return the seconds, peak and growth of one reading: pandas', or with no `options` ours."""

    def megabytes(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    before, start = megabytes("VmRSS"), time.process_time()
    if options is None:
        read_table(path, "x11", TableOptions())
    else:
        pd.read_csv(path, **options)
    return time.process_time() - start, megabytes("VmHWM"), megabytes("VmHWM") - before


if __name__ == "__main__":
    rows = int(sys.argv[1]) if sys.argv[1:] else 200_000
    fresh = multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        for name in ("floats", "mixed", "German", "labels"):
            path = Path(folder, f"{name}.csv")
            options = fresh.apply(write, (name, rows, path))
            theirs, ours = (
                np.min([fresh.apply(measure, (path, given)) for _ in range(3)], axis=0)
                for given in (options, None)
            )
            for who, figures in (("pandas", theirs), ("pyrobnn", ours)):
                print(
                    "{:7} {:8} {:.2f} s, peak {:.0f} MB, growth {:.0f} MB".format(
                        name, who, *figures
                    )
                )
            print(f"{name:7} ratios   {(ours / theirs).round(1)}")
