"""`fit(..., pretrained=True)` beside the plain network, its temperature scaling and two peers.

Small convolutional networks are trained on Fashion-MNIST in seven ways, and a timm ResNet18 is
fine-tuned on CIFAR-10. Shifted images are rotated by 30°. Unfamiliar ones are digits, and are told
apart by entropy. Times are in forward passes of the plain network over the same rows.
"""

import argparse
import copy
import warnings
from dataclasses import dataclass

import torch
from scipy.optimize import minimize_scalar
from timing import best_times, hardware, print_table
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn as pb
from pyrobnn.diagnostics.scores.metrics import auroc, reliability
from pyrobnn.study.datasets import Data, load_split
from pyrobnn.study.datasets.shifts import rotate


@dataclass(frozen=True)
class Recipe:
    rows: int = 20_000
    epochs: int = 4
    lr: float = 3e-3
    decay: float = 0.0
    smoothing: float = 0.0
    mixup: bool = False
    head_only: bool = False
    timm: bool = False


RECIPES = {
    "usual": Recipe(),
    "zero loss": Recipe(rows=1500, epochs=70),
    "stopped early": Recipe(epochs=1, lr=1e-3),
    "label smoothing": Recipe(smoothing=0.1),
    "mixup": Recipe(mixup=True),
    "weight decay": Recipe(decay=0.01),
    "head on 200 rows": Recipe(rows=200, epochs=200, lr=0.01, head_only=True),
    "timm ResNet18": Recipe(rows=3000, epochs=2, lr=1e-3, timm=True),
}


def conv_net():
    body = [nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 5), nn.ReLU()]
    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(*body, *head)


def train(net, data, recipe):
    (x, y), weights = data, [p for p in net.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(weights, recipe.lr, weight_decay=recipe.decay)
    batches = [rows for _ in range(recipe.epochs) for rows in torch.randperm(len(y)).split(100)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for rows in batches:
        images, labels = x[rows], F.one_hot(y[rows], 10).float()
        if recipe.mixup:
            share = torch.distributions.Beta(0.4, 0.4).sample()
            images, labels = (part.lerp(part.flip(0), share) for part in (images, labels))
        optimizer.zero_grad()
        F.cross_entropy(net(images), labels, label_smoothing=recipe.smoothing).backward()
        optimizer.step()
        schedule.step()
    return net.eval()


def network(recipe, data, digits, seed):
    torch.manual_seed(seed)
    if recipe.timm:
        import timm

        net = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10)
        return train(net, data, recipe)
    net = conv_net()
    if recipe.head_only:
        train(net, digits, Recipe(epochs=2)).requires_grad_(False)
        net[-1] = nn.Linear(64, 10)
    return train(net, data, recipe)


def parts(recipe, seed):
    """Return training, validation and test rows, and digits."""
    source, count = ("cifar10-subset", 1000) if recipe.timm else ("fashion-mnist", 4000)
    rows = {"train_rows": recipe.rows, "test_rows": count, "normalize": True}
    split = load_split(Data(source=source, valid_fraction=0.05, ood=["mnist"], **rows), seed)
    digits = load_split(Data(source="mnist", train_rows=5000, normalize=True), seed).train
    return split.train, split.valid, split.test, split.ood["mnist"][:1000], digits


def in_batches(function):
    return torch.no_grad()(lambda x: torch.cat([function(rows) for rows in x.split(250)]))


def temperature_scaled(net, valid):
    logits = in_batches(net)(valid[0])
    best = minimize_scalar(lambda f: F.cross_entropy(f * logits, valid[1]).item(), bounds=(0.01, 9))
    return in_batches(lambda x: (net(x) * best.x).softmax(-1))


def laplace_torch(net, data):
    """The peer's own default: a Kronecker last layer, its prior by the evidence, and the probit."""
    from laplace import Laplace

    fitted = Laplace(copy.deepcopy(net).requires_grad_(), "classification")
    fitted.fit(DataLoader(TensorDataset(*data), 250))
    fitted.optimize_prior_precision("glm")
    return in_batches(fitted)


def ours(net, data, prior, method=None, **options):
    model = pb.BNN(net, prior, likelihood=pb.Categorical())
    return pb.fit(model, data, method, pretrained=True, progress=False, **options)


def serving(post):
    module = post.to_module()
    return in_batches(lambda x: module(x)["probs"])


def scores(predict, test, unfamiliar):
    (x, y), entropy = test, lambda probs: torch.special.entr(probs).sum(-1)
    probs, shifted = predict(x), predict(rotate(x[:1000], 30))
    nll, shift = (F.nll_loss(p.clamp_min(1e-30).log(), y[: len(p)]) for p in (probs, shifted))
    detection = auroc(entropy(probs), entropy(predict(unfamiliar)))
    return f"{nll:.3f}", f"{reliability(probs, y).ece:.3f}", f"{shift:.2f}", f"{detection:.3f}"


def rows(name, seed):
    recipe = RECIPES[name]
    data, valid, test, unfamiliar, digits = parts(recipe, seed)
    nets = [network(recipe, data, digits, 3 * seed + member) for member in range(3)]
    net, posts = nets[0], {}
    plain = in_batches(lambda x: net(x).softmax(-1))
    contenders = {
        "Plain": plain,
        "Temperature scaling": temperature_scaled(net, valid),
        "Ensemble of 3": in_batches(lambda x: sum(one(x).softmax(-1) for one in nets) / 3),
    }
    fits = {
        "Plain": lambda: plain(data[0]),
        "laplace-torch": lambda: contenders.update({"laplace-torch": laplace_torch(net, data)}),
        "All weights": lambda: posts.update({"All weights": ours(net, data, pb.Isotropic())}),
        "Last layer": lambda: posts.update({"Last layer": ours(net, data, pb.LastLayer())}),
    }
    fitting = best_times(fits, 1, warm_up=not recipe.timm)
    posts["All weights, valid="] = ours(net, data, pb.Isotropic(), valid=valid)
    posts["Last layer, valid="] = ours(net, data, pb.LastLayer(), valid=valid)
    if not recipe.timm:
        posts['All weights, link="mc"'] = ours(net, data, pb.Isotropic(), pb.Laplace(link="mc"))
    contenders |= {n: lambda x, post=post: post.predict(x).probs for n, post in posts.items()}
    served = {n: serving(post) for n, post in posts.items() if "mc" not in n}
    many, one = test[0][:250], test[0][:1]

    def run(predict, x):
        """A lone row is repeated, or the time would be that of filling the caches."""
        for _ in range(10 if len(x) == 1 else 1):
            predict(x)

    times = [
        best_times({n: lambda f=f, x=x: run(f, x) for n, f in group.items()}, repeats)
        for group, x, repeats in (
            (contenders, many, 5),
            (contenders, one, 4),
            (served | {"Plain": plain}, one, 4),
        )
    ]
    for label, predict in contenders.items():
        ratios = (f"{t[label] / t['Plain']:.1f}" if label in t else "" for t in (*times, fitting))
        yield name, label, *scores(predict, test, unfamiliar), *ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(RECIPES))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    quality = ["NLL", "ECE", "Shifted NLL", "AUROC"]
    header = ["Network", "Method", *quality, "250 rows", "1 row", "1 row, served", "Fit"]
    every = (row for name in options.networks for row in rows(name, options.seed))
    print_table(hardware(), header, every)
