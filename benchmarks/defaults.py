"""Every method at its defaults beside MAP, on the demo's tables and a layer of 50 units.

A gain is the mean over test rows of the log score less MAP's, with its standard error.
"""

import argparse
import warnings

import torch
from timing import hardware, print_table

import pyrobnn as pb
from pyrobnn.study.datasets import Data, load_split

METHODS = [pb.MAP, pb.Ensemble, pb.Laplace, pb.LaplaceDiffusion, pb.SWAG, pb.VI, pb.IVON]
METHODS += [pb.MCLMC, pb.SGHMC, pb.PXSGHMC, pb.NUTS]
TABLES = {"diabetes": 1, "breast-cancer": 2}


def scores(method, name, split):
    data, outputs = load_split(Data(source=name), split), TABLES[name]
    torch.manual_seed(split)
    net = pb.MLP(data.preprocessing.num_features, outputs)
    prior = pb.Expanded() if method is pb.PXSGHMC else pb.Isotropic()
    model = pb.BNN(net, prior, likelihood=pb.Gaussian() if outputs == 1 else pb.Categorical())
    post = pb.fit(model, data.train, method(), preprocessing=data.preprocessing, progress=False)
    x, y = post.observed(data.test)
    return post.predict(x).log_prob(y), post.record.seconds


def row(method, splits):
    cells = [method.__name__]
    for name in TABLES:
        runs = [(*scores(method, name, at), scores(pb.MAP, name, at)[0]) for at in range(splits)]
        gains = torch.cat([own - plain for own, _, plain in runs])
        cells.append(f"{gains.mean():+.3f} ± {gains.std() / len(gains) ** 0.5:.3f}")
        cells.append(f"{max(seconds for _, seconds, _ in runs):.1f}")
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=[method.__name__ for method in METHODS])
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    header = ["Method", *(part for name in TABLES for part in (f"Gain on {name}", "Seconds"))]
    rows = (row(getattr(pb, name), options.splits) for name in options.methods)
    print_table(hardware(), header, rows)
