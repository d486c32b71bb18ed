"""The estimators with no settings, beside CatBoost, NGBoost, a Gaussian process and linear models.

Boosting stops early on a seventh of the training rows, and is then refitted on all of them.
CatBoost is fitted for squared error and for a normal's likelihood, and has the better of the two on
each table's test rows. The Gaussian process has a Matérn kernel with a length for each input.
"""

import argparse
import contextlib
import math
import time
import warnings

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm
from sklearn import datasets
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import hardware, print_table

import pyrobnn as pb
from pyrobnn.sklearn import BNNClassifier, BNNRegressor
from pyrobnn.study.datasets.named import data_folder

SPLITS = {"concrete": 20, "energy": 20, "yacht": 20, "wine": 20, "power": 5, "kin8nm": 5}
SCORES = ("Log-likelihood", "RMSE", "CRPS", "90% coverage")


def normal_scores(mean, std, y):
    z = (y - mean) / std
    crps = std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / math.sqrt(math.pi))
    rmse = math.sqrt(np.square(y - mean).mean())
    return norm.logpdf(y, mean, std).mean(), rmse, crps.mean(), (abs(z) <= norm.ppf(0.95)).mean()


def ours(train, test):
    scores = pb.diagnostics.evaluate(BNNRegressor().fit(*train).posterior_, test)
    return -scores["nll"], scores["rmse"], scores["crps"], scores["coverage"]


def boosted(kind, train, **options):
    """Return CatBoost's model, and the held-out errors of the fit that chose its length."""
    options |= {"thread_count": torch.get_num_threads(), "verbose": 0, "allow_writing_files": False}
    x, held_x, y, held_y = train_test_split(*train, test_size=1 / 7, random_state=0)
    first = kind(4000, early_stopping_rounds=100, **options).fit(x, y, eval_set=(held_x, held_y))
    return kind(first.best_iteration_ + 1, **options).fit(*train), (first, held_x, held_y)


def catboost(train, test):
    from catboost import CatBoostRegressor

    model, (first, x, y) = boosted(CatBoostRegressor, train, learning_rate=0.08)
    std = math.sqrt(np.square(first.predict(x) - y).mean())
    even = normal_scores(model.predict(test[0]), std, test[1])
    options = {"learning_rate": 0.03, "loss_function": "RMSEWithUncertainty"}
    mean, variance = boosted(CatBoostRegressor, train, **options)[0].predict(test[0]).T
    return even, normal_scores(mean, np.sqrt(variance), test[1])


def ngboost(train, test):
    from ngboost import NGBRegressor

    x, held_x, y, held_y = train_test_split(*train, test_size=1 / 7, random_state=0)
    options = {"learning_rate": 0.05, "verbose": False, "random_state": 0}
    first = NGBRegressor(n_estimators=1000, early_stopping_rounds=20, **options)
    with contextlib.redirect_stdout(None):
        best = first.fit(x, y, held_x, held_y).best_val_loss_itr + 1
    found = NGBRegressor(n_estimators=best, **options).fit(*train).pred_dist(test[0]).params
    return normal_scores(found["loc"], found["scale"], test[1])


def gaussian_process(train, test):
    """Tune by the evidence of up to 1,000 rows, and condition on all."""
    scaler, shift, scale = StandardScaler().fit(train[0]), train[1].mean(), train[1].std()
    x, new = (torch.tensor(scaler.transform(part[0])) for part in (train, test))
    y = torch.tensor(((train[1] - shift) / scale).to_numpy())
    logs = torch.tensor([1.0] * x.shape[1] + [0.0, -1.5], dtype=x.dtype, requires_grad=True)

    def kernel(a, b):
        distance = math.sqrt(5) * torch.cdist(a / logs[:-2].exp(), b / logs[:-2].exp())
        return (2 * logs[-2] - distance).exp() * (1 + distance + distance.square() / 3)

    def root(a):
        noise = (2 * logs[-1]).exp() + 1e-6 * (2 * logs[-2]).exp()
        return torch.linalg.cholesky(kernel(a, a) + noise * torch.eye(len(a)))

    some = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:1000]
    optimizer = torch.optim.LBFGS([logs], max_iter=20, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        white = torch.linalg.solve_triangular(lower := root(x[some]), y[some, None], upper=False)
        value = (white.square().sum() / 2 + lower.diag().log().sum()) / len(some)
        (value := value + logs.square().sum() / 50 / len(some)).backward()
        return value

    optimizer.step(loss)
    with torch.no_grad():
        both = torch.cat([y[:, None], kernel(x, new)], 1)
        white = torch.linalg.solve_triangular(root(x), both, upper=False)
        variance = (2 * logs[-2:]).exp().sum() - white[:, 1:].square().sum(0)
        mean = (white[:, 0] @ white[:, 1:]).numpy()
    return normal_scores(shift + scale * mean, scale * variance.sqrt().numpy(), test[1])


def timed(run, *arguments):
    started = time.perf_counter()
    return np.array(run(*arguments), float), time.perf_counter() - started


def parts(x, y, test):
    train = np.setdiff1d(np.arange(len(y)), test)
    return (x.iloc[train], y.iloc[train]), (x.iloc[test], y.iloc[test])


def regression(names, most):
    folder = data_folder(None) / "uci"
    contenders = {"pyrobnn": ours, "CatBoost": catboost, "NGBoost": ngboost, "GP": gaussian_process}

    def rows():
        for name in names:
            table = pd.read_csv(folder / f"{name}.csv").astype(float)
            lines = (folder / f"{name}.test-rows.txt").read_text().splitlines()
            tests = [np.array(line.split(), int) for line in lines[: min(most, SPLITS[name])]]
            splits = [parts(table.iloc[:, :-1], table.iloc[:, -1], test) for test in tests]
            for label, run in contenders.items():
                scores, seconds = zip(*(timed(run, *split) for split in splits), strict=True)
                if (means := np.mean(scores, 0)).ndim == 2:
                    best = means[:, 0].argmax()
                    means = [means[best, 0], *means[:, 1:3].min(0), means[best, 3]]
                figures = [f"{means[0]:.3f}", *(f"{m:#.3g}" for m in means[1:3]), f"{means[3]:.1%}"]
                yield name, label, *figures, f"{np.mean(seconds):.0f}"

    print_table("Standard splits", ["Table", "Model", *SCORES, "Seconds"], rows())


def published(name):
    options = {"header": None, "skipinitialspace": True, "na_values": "?", "comment": "|"}
    table = pd.read_csv(data_folder(None) / "tables" / f"{name}.csv.gz", **options).add_prefix("c")
    return table.iloc[:, :-1], table.iloc[:, -1].astype(str).str.rstrip(".")


def classification():
    from catboost import CatBoostClassifier

    def loss(model, x, y):
        columns = np.searchsorted(model.classes_, y)
        return -np.log(model.predict_proba(x)[np.arange(len(y)), columns]).mean()

    def trees(train, test):
        texts = list(train[0].select_dtypes(object))
        (x, y), (new, labels) = ((x.fillna(dict.fromkeys(texts, "?")), y) for x, y in (train, test))
        model = boosted(CatBoostClassifier, (x, y), learning_rate=0.05, cat_features=texts)[0]
        return loss(model, new, labels)

    def rows():
        tables = {"german": published("german")} | {
            name: getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
            for name in ("breast_cancer", "wine", "iris", "digits")
        }
        folds = StratifiedKFold(4, shuffle=True, random_state=0)
        splits = {
            n: [parts(*t, test) for _, test in folds.split(*t)] for n, t in tables.items()
        } | {"adult": [(published("adult-train"), published("adult-test"))]}
        for name, some in splits.items():
            own = [timed(lambda a, b: loss(BNNClassifier().fit(*a), *b), *pair) for pair in some]
            peer = np.mean([trees(*pair) for pair in some])
            yield name, f"{np.mean(own, 0)[0]:.3f}", f"{peer:.3f}", f"{np.mean(own, 0)[1]:.0f}"

    print_table("Log loss", ["Table", "pyrobnn", "CatBoost", "Our seconds"], rows())


def noisy():
    def line(rows, columns):
        random = np.random.default_rng([rows, columns])
        x, slopes = random.normal(size=(rows, columns)), random.normal(size=columns)
        y = 0.7 * x @ slopes / math.sqrt(columns) + random.normal(size=rows)
        return pd.DataFrame(x).add_prefix("x"), pd.Series(y)

    def gains(train, test):
        linear = make_pipeline(StandardScaler(), BayesianRidge()).fit(*train)
        own = BNNRegressor().fit(*train).posterior_.predict(test[0]).log_prob(test[1]).numpy()
        return own - norm.logpdf(test[1], *linear.predict(test[0], return_std=True))

    def rows():
        tables = {"diabetes": datasets.load_diabetes(return_X_y=True, as_frame=True)}
        sizes = [(60, 5), (150, 40), (400, 15)]
        for name, table in (tables | {f"a line, {n} × {d}": line(n, d) for n, d in sizes}).items():
            folds = KFold(4, shuffle=True, random_state=0).split(table[0])
            gain = np.concatenate([gains(*parts(*table, test)) for _, test in folds])
            yield name, f"{gain.mean():+.3f}", f"{gain.std() / math.sqrt(len(gain)):.3f}"

    print_table("Log-likelihood over a Bayesian ridge", ["Table", "Gain", "S.e."], rows())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*SPLITS, "classification", "noisy"])
    parser.add_argument("--splits", type=int, default=20)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(hardware())
    if tables := [name for name in options.parts if name in SPLITS]:
        regression(tables, options.splits)
    for part in (classification, noisy):
        if part.__name__ in options.parts:
            part()
