"""The classes of the manual's page on extending give right answers, and get all that ours get."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
import torch

import pyrobnn as pb
from pyrobnn.inference.runtime.checkpoints import folder
from tests import problems
from tests.problems import COVARIANCE, MEAN, X, Y, linear_model, regression, small_net, summary

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def manual():
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    classes = [node for node in ast.parse("".join(blocks)).body if isinstance(node, ast.ClassDef)]
    names = {"pb": pb, "torch": torch, "dataclass": dataclasses.dataclass, "__name__": "__main__"}
    exec(compile(ast.Module(classes, []), "extending.md", "exec"), names)
    return names


def test_the_sampler_draws_from_the_conjugate_posterior(manual):
    sizes = {"num_chains": 64, "num_samples": 60, "warmup_steps": 10, "steps_per_sample": 50}
    post = pb.fit(linear_model(), (X, Y), manual["SGLD"](step_size=2e-3, **sizes))
    draws = problems.weight_and_bias(post.draws)
    torch.testing.assert_close(draws.mean(0), MEAN, atol=0.02, rtol=0)
    torch.testing.assert_close(draws.T.cov(), COVARIANCE, atol=0.006, rtol=0)


def test_the_sampler_saves_and_gets_a_report_with_its_own_advice(manual, tmp_path):
    method = manual["SGLD"](num_samples=30, warmup_steps=0, steps_per_sample=2)
    post = pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), regression(), method)
    post.save(tmp_path / "post")
    loaded, (x, y) = pb.load(tmp_path / "post", small_net()), regression()
    assert summary(loaded.predict(x)).equal(summary(post.predict(x)))
    report = pb.diagnostics.report({"mine": loaded}, (x + 0.1, y), tmp_path / "report.html")
    assert "Try SGLD(steps_per_sample=8)" in " ".join(report.verdict)


def test_a_sampler_that_blows_up_says_so(manual):
    with pytest.raises(pb.DivergenceError, match="shorter step"):
        pb.fit(linear_model(), (X, Y), manual["SGLD"](step_size=10.0, num_samples=10))


@pytest.mark.parametrize("name", ["SGLD", "Signum"])
def test_a_stopped_fit_goes_on_from_its_checkpoint(name, manual, tmp_path, monkeypatch):
    kind, calls, limit = manual[name], [], None
    update = kind.update

    def counted(*arguments):
        if len(calls) == limit:
            raise KeyboardInterrupt
        calls.append(update(*arguments))

    monkeypatch.setattr(kind, "update", counted)
    monkeypatch.setattr(folder.Loop, "is_due", lambda self, finished=False: True)
    sizes = {"num_samples": 7, "warmup_steps": 3, "steps_per_sample": 2}
    method = kind(**sizes) if name == "SGLD" else pb.MAP(epochs=20, optimizer=kind())
    model = linear_model()
    whole, limit = pb.fit(model, (X, Y), method), 32
    with pytest.raises(KeyboardInterrupt):
        pb.fit(model, (X, Y), method, checkpoint=tmp_path, on_interrupt="raise")
    limit = None
    resumed = pb.fit(model, (X, Y), method, checkpoint=tmp_path)
    assert len(calls) == 40
    assert summary(resumed.predict(X)).equal(summary(whole.predict(X)))


def test_the_optimiser_finds_the_mode(manual):
    post = pb.fit(linear_model(), (X, Y), pb.MAP(epochs=1000, optimizer=manual["Signum"]()))
    torch.testing.assert_close(problems.weight_and_bias(post.draws)[0], MEAN, atol=1e-3, rtol=0)
    assert post.record.settings["optimizer"] == {"type": "Signum", "momentum": 0.9}


def test_the_form_predicts_and_restores_itself(manual, tmp_path):
    model = linear_model()
    post = pb.fit(model, (X, Y), manual["Jitter"](scale=0.3))
    spread = post.predict(X, num_samples=4000).epistemic_std
    torch.testing.assert_close(spread, 0.3 * problems.DESIGN.norm(dim=1), atol=0, rtol=0.05)
    post.save(tmp_path / "post")
    loaded = pb.load(tmp_path / "post", model.network.module)
    assert type(loaded) is manual["Jittered"] and loaded.record.method == "jitter"
    assert summary(loaded.predict(X)).equal(summary(post.predict(X)))
