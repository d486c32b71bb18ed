"""Draw the figure of docs/evidence/laplace-sensitivity.md from the study's sweep.

pyrobnn run diagnostics/laplace-sensitivity.toml --data DIR
python examples/plot_laplace_sensitivity.py out/laplace-sensitivity/mnist/sweep.nc FIGURE.png
"""

import itertools
import sys

import xarray
from matplotlib import colormaps
from matplotlib.figure import Figure

sweep = xarray.load_dataset(sys.argv[1]).sel(likelihood_temperature=1).mean("seed")
columns = [*itertools.product(["kron", "diag"], ["probit", "bridge"]), ("kron", "mc")]
rows = list(itertools.product(sweep.model.values, ["nll", "ece"]))
figure = Figure(figsize=(12, 8.5), layout="constrained")
axes = figure.subplots(len(rows), len(columns), sharex=True, sharey="row")
for (model, score), line in zip(rows, axes, strict=True):
    line[0].set_ylabel(f"{model}: {score.upper()}")
    for (structure, link), ax in zip(columns, line, strict=True):
        cells = sweep[score].sel(model=model, structure=structure, link=link)
        for at, precision in enumerate(sweep.prior_precision.values):
            curve = cells.sel(prior_precision=precision)
            ax.plot(
                sweep["shift"], curve, color=colormaps["viridis"](at / 5.5), label=f"{precision:g}"
            )
        ax.grid(alpha=0.3)
for (structure, link), top, bottom in zip(columns, axes[0], axes[-1], strict=True):
    top.set_title(f"{structure}, {link}")
    bottom.set(xlabel="Rotation in degrees", xticks=[0, 45, 90, 135, 180])
figure.legend(
    *ax.get_legend_handles_labels(), title="Prior precision", ncols=6, loc="outside upper center"
)
figure.savefig(sys.argv[2], dpi=80)
