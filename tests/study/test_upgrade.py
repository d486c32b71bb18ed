import shutil
from pathlib import Path

import pandas as pd

import pyrobnn
from pyrobnn.inference import fit
from pyrobnn.study import cache, read_study, run_study

STUDY = """
seeds = [0]
report = false
data = { source = "rows.csv", target = "y" }
models = { net = { type = "MLP", hidden = [2] } }
methods = [{ method = { type = "MAP", epochs = 2 } }]
"""


def test_a_study_is_computed_again_after_the_package_changes(tmp_path, monkeypatch):
    rows = pd.DataFrame({"x": [row % 7 + row / 50 for row in range(40)]})
    rows.assign(y=rows.x**2).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "study.toml").write_text(STUDY)
    package, fits = tmp_path / "installed" / "pyrobnn", []
    shutil.copytree(Path(pyrobnn.__file__).parent, package, ignore=shutil.ignore_patterns("*.pyc"))

    def counting(*arguments, **options):
        fits.append(arguments)
        return fit(*arguments, **options)

    def run():
        # As in a new process, nothing is remembered but the files.
        for value in vars(cache).values():
            getattr(value, "cache_clear", lambda: None)()
        run_study(read_study(tmp_path / "study.toml"), tmp_path / "out")
        return len(fits)

    monkeypatch.setattr("pyrobnn.study.fits.fit", counting)
    assert run() == 1
    with monkeypatch.context() as moved:
        moved.setattr(cache, "__file__", str(package / "study" / "cache.py"))
        assert run() == 1
        with (package / "inference" / "optimize.py").open("a") as source:
            source.write("UPGRADED = True\n")
        assert run() == 2
    assert run() == 2
