"""A fit that is stopped anywhere goes on to the result that it would have had."""

import itertools
import json
import os
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, Dataset

import pyrobnn as pb
from pyrobnn import seeds
from pyrobnn.inference.runtime.checkpoints import folder
from tests import stored_fits
from tests.problems import QUICK, regression, small_net, summary

# The samplers take only a few steps.
pytestmark = pytest.mark.filterwarnings(
    "ignore:A chain hardly moved",
    "ignore:The samples underfit",
)

FIXTURES = Path(__file__).parent / "fixtures"
SAMPLER = pb.SGHMC(num_samples=6, num_chains=2, warmup_steps=2, steps_per_sample=3, batch_size=8)


class Stop(BaseException):
    """Stands for a kill: nothing in the library catches it."""


class Fuse(nn.Module):
    """Counts forward passes, and raises at one of them."""

    calls, limit, error = 0, None, Stop

    def forward(self, x):
        Fuse.calls += 1
        if Fuse.calls == Fuse.limit:
            raise Fuse.error
        return x


class Jittered(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, at):
        return self.x[at] + 0.1 * torch.randn(3), self.y[at]


@pytest.fixture(autouse=True)
def _save_at_every_round(monkeypatch):
    monkeypatch.setattr(folder, "_SHORTEST_WAIT", 0.0)
    monkeypatch.setattr(folder, "_LONGEST_WAIT", 0.0)
    monkeypatch.setattr(folder, "_WRITING_SHARE", 1e9)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    Fuse.calls, Fuse.limit, Fuse.error = 0, None, Stop


def model_of(prior=None, *layers):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 5), *layers, nn.Tanh(), Fuse(), nn.Linear(5, 1))
    return pb.BNN(net, prior or pb.Isotropic(), likelihood=pb.Gaussian())


def counted(*arguments, limit=None, **options):
    Fuse.calls, Fuse.limit = 0, limit
    post = pb.fit(*arguments, **options)
    Fuse.limit = None
    return post, Fuse.calls


def assert_same(one, other):
    x = regression()[0]
    assert torch.equal(summary(one.predict(x)), summary(other.predict(x)))
    assert replace(one.record, seconds=0) == replace(other.record, seconds=0)
    assert all(torch.equal(one.sample_stats[n], other.sample_stats[n]) for n in one.sample_stats)


def stateful():
    return model_of(None, nn.BatchNorm1d(5), nn.Dropout(0.2))


def as_loader():
    return DataLoader(Jittered(*regression()), batch_size=8)


short = pb.MAP(epochs=4, batch_size=8)
px = pb.PXSGHMC(num_samples=4, num_chains=2, warmup_steps=2, steps_per_sample=4, batch_size=8)
CASES = {
    "dropout and batch statistics": (stateful, regression, short, {}),
    "early stopping": (stateful, regression, short, {"valid": regression(9)}),
    "augmentation": (model_of, as_loader, replace(SAMPLER, num_samples=3), {}),
    "vectorised chains": (model_of, regression, SAMPLER, {}),
    "a point stage": (lambda: model_of({"0": pb.Point(), "*": pb.Isotropic()}), regression,
                      pb.Laplace(training=short), {}),
    "px-sghmc": (lambda: model_of(pb.Expanded()), regression, px, {}),
    "nuts": (model_of, regression, replace(QUICK["nuts"], num_samples=8), {"pretrained": True}),
    "swag": (model_of, regression, replace(QUICK["swag"], epochs=3, training=short), {}),
    "diffusion": (model_of, regression, replace(QUICK["diffusion"], training=short), {}),
    "vi": (model_of, regression, pb.VI(epochs=20, anneal=0.3), {"valid": regression(9)}),
    "full guide": (lambda: model_of(pb.LowRank(1)), regression, pb.VI(guide="full", epochs=60), {}),
    "ensemble": (stateful, regression, pb.Ensemble(method=short, size=2), {}),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_a_fit_that_is_stopped_twice_ends_as_if_it_never_was(case, tmp_path):
    make, data, method, options = CASES[case]
    whole, calls = counted(make(), data(), method, **options)
    options = {**options, "checkpoint": tmp_path}
    with pytest.raises(Stop):
        counted(make(), data(), method, limit=int(0.55 * calls), **options)
    left = counted(make(), data(), method, **options | {"checkpoint": copy_of(tmp_path)})[1]
    assert left < calls, "nothing was taken from the checkpoint"
    with pytest.raises(Stop):
        counted(make(), data(), method, limit=int(0.85 * left), **options)
    for _ in range(2):  # to the end, and then from a finished checkpoint
        assert_same(counted(make(), data(), method, **options)[0], whole)


def test_a_finished_chain_that_hardly_moved_resumes(tmp_path):
    method = replace(SAMPLER, step_size=1e-5)
    whole = pb.fit(model_of(), regression(), method, checkpoint=tmp_path)
    assert "hardly moved" in " ".join(whole.record.warnings)
    assert_same(pb.fit(model_of(), regression(), method, checkpoint=tmp_path), whole)


def classifier():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 5), Fuse(), nn.Linear(5, 2))
    return pb.BNN(net, likelihood=pb.Categorical())


def holding_out(**options):
    x, method = regression()[0], pb.Ensemble(method=pb.Laplace(training=short), size=2)
    return pb.fit(classifier(), (x, (x[:, 0] > 0).long()), method, **options)


def test_a_checkpoint_keeps_the_rows_that_were_held_out(tmp_path, monkeypatch):
    whole, generator, x = holding_out(checkpoint=tmp_path), seeds.generator, regression()[0]

    def later_rule(seed, purpose, *rest, **options):
        return generator(seed + (purpose == "held out"), purpose, *rest, **options)

    monkeypatch.setattr(seeds, "generator", later_rule)
    assert not torch.equal(summary(holding_out().predict(x)), summary(whole.predict(x)))
    assert_same(holding_out(checkpoint=tmp_path), whole)


def test_training_does_not_go_on_without_its_held_out_rows(tmp_path):
    holding_out(checkpoint=tmp_path)
    for file in tmp_path.glob("*held-out*"):
        file.unlink()
    with pytest.raises(pb.FormatError, match=r"lacks .*held-out"):
        holding_out(checkpoint=tmp_path)


@pytest.mark.parametrize("name", stored_fits.FITS)
@pytest.mark.parametrize("version", range(1, folder.FORMAT.version + 1))
def test_checkpoints_of_every_format_end_as_their_release_would_have(version, name, tmp_path):
    with zipfile.ZipFile(FIXTURES / f"checkpoints-v{version}.zip") as archive:
        archive.extractall(tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())[name]
    (tmp_path / "unstarted").mkdir()
    shutil.copy(tmp_path / name / folder.MANIFEST, tmp_path / "unstarted")
    result, passes = stored_fits.run(name, checkpoint=tmp_path / name)
    assert passes < stored_fits.run(name, checkpoint=tmp_path / "unstarted")[1]
    assert result == pytest.approx(expected, rel=1e-6, abs=1e-9)


def copy_of(path):
    return shutil.copytree(path, path.with_name(path.name + "-copy"))


def test_augmentation_does_not_depend_on_the_loaders_workers():
    rows = [model_of().rows(DataLoader(Jittered(*regression()), 8, num_workers=n)) for n in (0, 1)]
    streams = [one.shuffled(30, torch.Generator().manual_seed(1)) for one in rows]
    (a, later), (b, _) = ([x for x, _ in itertools.islice(stream, 2)] for stream in streams)
    assert torch.equal(a, b)
    assert not torch.allclose(a.sum(0), later.sum(0))


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("seed", {"seed": 1}),
        ("method", {"method": pb.MAP(epochs=3)}),
        ("data", {"data": (regression()[0], regression()[1] + 1e-6)}),
        ("valid", {"valid": regression(9)}),
        ("priors", {"model": model_of(pb.Isotropic(0.5))}),
        ("starting weights", {"model": pb.BNN(small_net(), likelihood=pb.Gaussian())}),
    ],
)
def test_the_checkpoint_of_another_fit_is_refused(part, change, tmp_path):
    call = {"model": model_of(), "data": regression(), "method": pb.MAP(epochs=2)}
    pb.fit(**call, checkpoint=tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(pb.FormatError, match=f"another fit.*{part}"):
        pb.fit(**call | change, checkpoint=tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_other_settings_of_a_layer_are_refused(tmp_path):
    pb.fit(model_of(None, nn.Dropout(0.1)), regression(), short, checkpoint=tmp_path)
    with pytest.raises(pb.FormatError, match="differs: layer settings"):
        pb.fit(model_of(None, nn.Dropout(0.5)), regression(), short, checkpoint=tmp_path)


@pytest.mark.parametrize("change", ["one column", "order"])
def test_every_entry_of_a_dataset_counts_and_so_does_their_order(change, tmp_path):
    def fit(x, y):
        torch.manual_seed(0)
        model = pb.BNN(nn.Linear(64, 1), likelihood=pb.Gaussian())
        pb.fit(model, DataLoader(list(zip(x, y, strict=True)), 8), short, checkpoint=tmp_path)

    x, y = torch.randn(10, 64), torch.randn(10)
    fit(x, y)
    other = (x.flip(0), y.flip(0)) if change == "order" else (x + torch.eye(64)[1], y)
    with pytest.raises(pb.FormatError, match="differs: data"):
        fit(*other)


def test_a_checkpoint_does_not_change_a_fit_on_augmented_rows(tmp_path):
    plain = pb.fit(stateful(), as_loader(), short)
    assert_same(pb.fit(stateful(), as_loader(), short, checkpoint=tmp_path), plain)


@pytest.mark.parametrize("fault", ["cut", "flipped", "foreign", "newer", "missing"])
@pytest.mark.parametrize("pattern", ["fit.*", "*state*", "*draws-0*"])
def test_a_damaged_checkpoint_raises(fault, pattern, tmp_path):
    method = replace(SAMPLER, num_samples=1, warmup_steps=0, step_size=1e-3)
    whole = pb.fit(model_of(), regression(), method, checkpoint=tmp_path)
    (file,) = tmp_path.glob(pattern)
    content = file.read_bytes()
    if fault == "cut":
        file.write_bytes(content[:-20])
    elif fault == "flipped":
        at = content.index(b'"crc32":"') + 9
        file.write_bytes(content[:at] + b"x" + content[at + 1 :])
    elif fault == "missing":
        file.unlink()
    else:
        save_file({}, file, {"pyrobnn_checkpoint": "3"} if fault == "newer" else None)
    if (fault, pattern) == ("missing", "*state*"):  # as if it was killed before its first save
        assert_same(pb.fit(model_of(), regression(), method, checkpoint=tmp_path), whole)
        return
    with pytest.raises(pb.FormatError, match="Upgrade" if fault == "newer" else tmp_path.name):
        pb.fit(model_of(), regression(), method, checkpoint=tmp_path)


def test_a_file_is_not_taken_for_a_checkpoint(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(pb.FormatError, match="is a file"):
        pb.fit(model_of(), regression(), short, checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_full_disk_leaves_the_checkpoint_usable(tmp_path, monkeypatch):
    whole, writes = pb.fit(model_of(), regression(), SAMPLER), itertools.count()

    def fill_up(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if next(writes) == 7:
            os.truncate(path, 100)
            raise OSError("No space left on device")

    monkeypatch.setattr("pyrobnn.tensor_files.save_file", fill_up)
    with pytest.raises(OSError, match="No space"):
        pb.fit(model_of(), regression(), SAMPLER, checkpoint=tmp_path)
    assert_same(pb.fit(model_of(), regression(), SAMPLER, checkpoint=tmp_path), whole)


@pytest.mark.parametrize("case", ["vectorised chains", "augmentation", "nuts", "diffusion"])
def test_ctrl_c_returns_the_draws_so_far(case):
    make, data, method, options = CASES[case]
    whole, calls = counted(make(), data(), method, **options)
    Fuse.error = KeyboardInterrupt
    limit = calls - (2 if case in ("augmentation", "nuts") else 6)
    with pytest.warns(pb.PyroBNNWarning, match="interrupted"):
        part, _ = counted(make(), data(), method, limit=limit, **options)
    all_draws, kept = (post.draws["0.weight"].flatten(0, 1) for post in (whole, part))
    assert 0 < len(kept) < len(all_draws)
    assert all((draw == all_draws).flatten(1).all(1).any() for draw in kept)
    assert part.has_chains == (case == "vectorised chains")
    assert f"{len(kept)} of its {len(all_draws)} draws" in " ".join(part.record.warnings)
    with pytest.raises(KeyboardInterrupt):
        counted(make(), data(), method, limit=limit, on_interrupt="raise", **options)


def test_ctrl_c_keeps_finished_members_and_otherwise_goes_through():
    method, Fuse.error = pb.Ensemble(method=short, size=3), KeyboardInterrupt
    calls = counted(model_of(), regression(), method)[1]
    with pytest.warns(pb.PyroBNNWarning, match="2 of its 3 members"):
        counted(model_of(), regression(), method, limit=calls - 3)
    for early in (method, SAMPLER):
        with pytest.raises(KeyboardInterrupt):
            counted(model_of(), regression(), early, limit=12)
