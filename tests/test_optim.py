"""IVON against a closed form and its equations, and in other people's loops."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn as pb
from tests.problems import classification, regression, small_net

NOISE = 0.5


def line():
    x, y = regression(80)
    design = nn.functional.pad(x := x * torch.tensor([0.5, 1, 2]), (0, 1), value=1.0)
    precision = design.T @ design / NOISE**2 + torch.eye(4)
    return x, y, torch.linalg.solve(precision, design.T @ y / NOISE**2), precision.diag().rsqrt()


def loss_of(net, x, y):
    return ((net(x)[:, 0] - y) / NOISE).square().mean() / 2


def agrees(post, mean, std):
    loc, scale = (torch.cat([part["weight"][0], part["bias"]]) for part in (post.loc, post.scale))
    assert ((loc - mean).abs() < 0.4 * std).all()
    torch.testing.assert_close(scale, std, rtol=0.2, atol=0)


def test_the_method_is_exact_on_a_line():
    x, y, *exact = line()
    model = pb.BNN(nn.Linear(3, 1), pb.Isotropic(1.0), likelihood=pb.Gaussian(NOISE))
    agrees(pb.fit(model, (x, y), pb.IVON(), progress=False), *exact)


@pytest.mark.parametrize("style", ["closure", "bare", "accumulating"])
def test_the_optimiser_is_exact_on_a_line(style):
    (x, y, *exact), net = line(), nn.Linear(3, 1)
    optimizer = pb.optim.IVON(net.parameters(), num_data=80, num_steps=2000)

    def backward(rows):
        (loss_of(net, x[rows], y[rows]) / 2).backward()

    for _ in range(2000):
        if style == "closure":
            optimizer.step(lambda: (backward(slice(40)), backward(slice(40, 80))))
            continue
        optimizer.zero_grad()
        backward(slice(40))
        if style == "bare":
            backward(slice(40, 80))
        optimizer.step(None if style == "bare" else lambda: backward(slice(40, 80)))
    weight = net.weight.clone()
    agrees(post := optimizer.posterior(net, likelihood=pb.Gaussian(NOISE)), *exact)
    assert post.loc["weight"].equal(weight) and post.predict(x).mean.shape == y.shape
    with pytest.raises(pb.IncompatibleError, match="noise"):
        optimizer.posterior(net, likelihood=pb.Gaussian())
    with pytest.raises(pb.SettingError, match="num_steps"):
        optimizer.step()


def test_steps_follow_the_papers_equations_under_a_scheduler():
    (x, y), net = (part.double() for part in regression(50)), nn.Linear(3, 1, bias=False).double()
    given = {"lr": 0.1, "prior_scale": 0.3, "hessian": 2.0, "beta2": 0.9, "temperature": 0.5}
    optimizer = pb.optim.IVON(net.parameters(), num_data=50, num_steps=20, **given)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    m, g, h, decay, seen = net.weight.detach().clone(), 0, 2.0, 1 / (50 * 0.3**2), []

    def closure():
        loss_of(net, x, y).backward()
        seen[:] = net.weight.detach().clone(), net.weight.grad.clone()

    for t in range(1, 16):
        optimizer.step(closure)
        schedule.step()
        estimate = seen[1] * (seen[0] - m) * 100 * (h + decay)
        g = 0.9 * g + 0.1 * seen[1]
        h = 0.9 * h + 0.1 * estimate + 0.005 * (h - estimate) ** 2 / (h + decay)
        m = m - 0.1 * 0.8 ** (t - 1) * (2 + decay) * (g / (1 - 0.9**t) + decay * m) / (h + decay)
        torch.testing.assert_close(net.weight.detach(), m)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    torch.testing.assert_close(net.weight.detach(), m)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_bit_for_bit_under_autocast(dtype):
    (x, y), first = classification(40), small_net(3).to(dtype)
    second, file = copy.deepcopy(first), io.BytesIO()
    one, other = (pb.optim.IVON(n.parameters(), num_data=40, num_steps=30) for n in (first, second))

    def run(net, optimizer):
        for _ in range(15):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = cross_entropy(net(x), y)
            loss.backward()
            optimizer.step()

    run(first, one)
    torch.save(one.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    run(first, one), run(second, other)
    posts = (
        o.posterior(n, likelihood=pb.Categorical()) for n, o in ((first, one), (second, other))
    )
    assert next(posts).predict(x).probs.equal(next(posts).predict(x).probs)


@pytest.mark.filterwarnings("ignore")
def test_lightning_accumulates_with_it():
    lightning, (x, y, *exact) = pytest.importorskip("lightning"), line()

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = nn.Linear(3, 1).parameters()

        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias)

        def training_step(self, batch):
            return loss_of(self, *batch)

        def configure_optimizers(self):
            return pb.optim.IVON(self.parameters(), num_data=80, num_steps=1500)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, **quiet)
    halves = list(DataLoader(TensorDataset(x, y), 40)) * 1500
    trainer.fit(net := Line(), DataLoader(halves, None))
    agrees(trainer.optimizers[0].posterior(net, likelihood=pb.Gaussian(NOISE)), *exact)


@pytest.mark.filterwarnings("ignore")
def test_transformers_trainer_runs_it_in_bfloat16(tmp_path):
    from tests.adapters import classifier, sentences, transformers

    net, (x, y) = classifier(trained=False), sentences(96)
    rows = [{"input_ids": ids, "labels": k} for ids, k in zip(x["input_ids"], y, strict=True)]
    options = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 2, "max_steps": 90}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        tmp_path, bf16=True, max_grad_norm=0, **options, **quiet
    )
    optimizer = pb.optim.IVON(net.parameters(), num_data=96, num_steps=90)
    transformers.Trainer(net, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
    model = pb.BNN(net, likelihood=pb.Categorical())
    laplace = pb.fit(model, (x, y), pretrained=True, progress=False)
    for post in (optimizer.posterior(net, likelihood=pb.Categorical()), laplace):
        assert pb.diagnostics.evaluate(post, (x, y))["accuracy"] > 0.85
