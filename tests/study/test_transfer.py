"""Studies whose fits build on other fits, each held to the same steps written by hand."""

import sys
from pathlib import Path

import pytest
import torch

import pyrobnn as pb
from pyrobnn.inference.mcmc.chains import Chains
from pyrobnn.study import fits as fitting
from pyrobnn.study import read_study, run_study, timm_net
from pyrobnn.study.datasets import Data, load_split
from pyrobnn.study.sources import permuted
from tests.image_sets import write_bars

MODEL = """
models = { net = { type = "MLP", hidden = [5] }, prior = { type = "Isotropic", scale = 0.5 } }
"""
TRAINING = '{ type = "MAP", epochs = 8, batch_size = 32, lr = 0.05 }'
LAPLACE = f'{{ type = "Laplace", structure = "kron", link = "probit", training = {TRAINING} }}'
MAP = pb.MAP(epochs=8, batch_size=32, lr=0.05)
KRON = pb.Laplace(structure="kron", link="probit", training=MAP)
TRANSFER = f"""{MODEL}
report = false
data = {{ source = "mnist", half = 2, per_class = 10, valid_fraction = 0.2 }}
transfer = {{ data = {{ source = "mnist", half = 1 }}, method = {LAPLACE} }}

[[methods]]
name = "learned"
method = {LAPLACE}
prior = {{ output = {{ type = "Isotropic", scale = 1 }}, "*" = {{ type = "Learned" }} }}
use_valid = false
"""
SEQUENCE = f"""{MODEL}
permutations = 3
num_samples = 4
data = {{ source = "mnist", valid_fraction = 0.2 }}

[[methods]]
method = {LAPLACE}
use_valid = false
"""


@pytest.fixture
def run(tmp_path):
    write_bars(tmp_path / "mnist")

    def run(text):
        (tmp_path / "study.toml").write_text(text)
        results = run_study(read_study(tmp_path / "study.toml"), tmp_path / "out", data=tmp_path)
        assert not results.failures
        return results

    return run


@pytest.fixture
def fits(monkeypatch):
    calls = []

    def counting(model, data, method, **options):
        calls.append({"model": model, "data": data, "method": method})
        return pb.fit(model, data, method, **options)

    monkeypatch.setattr(fitting, "fit", counting)
    return calls


def start(tmp_path, **keys):
    split = load_split(Data(source="mnist", **keys), 0, tmp_path)
    return split, read_study(tmp_path / "study.toml").models[0].build(split, 0)


def by_hand(model, prior, data):
    model = pb.BNN(model.network.module, prior, likelihood=pb.Categorical())
    return pb.fit(model, data, KRON, progress=False)


def test_transfer_temperatures_and_certificates_are_the_plain_calls(run, tmp_path):
    head = "temperatures = [0.01]\nnum_samples = 4\ncertificate = { num_samples = 20, tried = 7 }"
    results = run(head + TRANSFER)
    origin, model = start(tmp_path, half=1)
    split, _ = start(tmp_path, half=2, per_class=10, valid_fraction=0.2)
    prior = pb.fit(model, origin.train, KRON).as_prior()
    prior |= dict.fromkeys(["output.weight", "output.bias"], pb.Isotropic(1))
    post, row = by_hand(model, prior, split.train), results.scores.iloc[0]
    assert row["nll"] == pytest.approx(pb.diagnostics.evaluate(post, split.test)["nll"], rel=1e-3)
    certificate = pb.diagnostics.certify(post, split.train, num_samples=20, tried=7)
    assert (row["bound"], row["kl"]) == pytest.approx((certificate.bound, certificate.kl), rel=1e-3)
    assert row["gibbs_error"] < row["bound"]
    cold = pb.Laplace(structure="kron", predictive="sampled", temperature=0.01, training=MAP)
    post = pb.fit(
        pb.BNN(model.network.module, prior, likelihood=pb.Categorical()), split.train, cold
    )
    expected = pb.diagnostics.evaluate(post, split.test, num_samples=4)["nll"]
    assert results.temperatures["nll"].item() == pytest.approx(expected, rel=1e-3)


def test_rows_that_were_standardised_get_no_certificate(run, fits):
    with pytest.raises(pb.SettingError, match="without normalize"):
        run("certificate = {}" + TRANSFER.replace("half = 2", "half = 2, normalize = true"))
    assert not fits


def test_arms_share_the_source_fit_and_start_at_it_but_for_the_head(run, fits):
    text = TRANSFER.replace("valid_fraction", "splits = [0, 1], valid_fraction")
    text = text[: text.index("[[methods]]")] + f"[[methods]]\nmethod = {TRAINING}\n"
    run(text + f'[[methods]]\nname = "scratch"\nmethod = {TRAINING}\ntransfer = false')
    assert len(fits) == 5
    source, warm, scratch = (call["model"].network.weights for call in fits[:3])
    assert torch.equal(scratch["hidden.0.weight"], source["hidden.0.weight"])
    assert not torch.equal(warm["hidden.0.weight"], source["hidden.0.weight"])
    assert torch.equal(warm["output.weight"], source["output.weight"])
    run(text.replace("half = 1", "half = 1, per_class = 5"))
    assert len(fits) == 8


def test_without_its_curvature_a_learned_prior_is_a_centred_one(run, fits):
    run(TRANSFER.replace('"Learned"', '"Learned", temperature = 4, curvature_scaling = 1e-12'))
    run(TRANSFER.replace('"Learned"', '"Centered", scale = 1'))
    learned, centered = (next(iter(call["model"].plan.values())) for call in fits[1:])
    rows = learned.scale * learned.left.T
    covariance = torch.kron(rows.T @ rows, (learned.right @ learned.right.T).double())
    torch.testing.assert_close(covariance, torch.eye(5 * 65).double(), atol=1e-4, rtol=0)
    assert torch.equal(learned.mean, centered.mean) and centered.scale == 1


def test_the_bound_chooses_from_a_grid_and_pays_for_every_point(run, monkeypatch):
    tried, certify = [], pb.diagnostics.certify

    def counting(*arguments, **options):
        tried.append(options["tried"])
        return certify(*arguments, **options)

    monkeypatch.setattr(pb.diagnostics, "certify", counting)
    text = 'choose_by = "bound"\ncertificate.num_samples = 50' + TRANSFER
    text = text.replace(", valid_fraction = 0.2", "") + 'grid.prior."*".temperature = [100, 0.1]'
    results = run(text)
    assert tried == [2, 2] and results.trials["bound"].nunique() == 2
    assert results.scores["bound"].item() == results.trials["bound"].min()


def test_a_sequence_carries_each_posterior_to_the_next_task(run, tmp_path):
    results = run(SEQUENCE + 'prior = { type = "Learned", temperature = 1 }')
    split, model = start(tmp_path, valid_fraction=0.2)
    prior, posts = pb.Isotropic(0.5), []
    for task in range(3):
        posts.append(by_hand(model, prior, permuted(split.train, task, 0)))
        prior = posts[-1].as_prior(1)
    assert len(results.tasks) == 5
    for row in results.tasks.itertuples():
        scores = pb.diagnostics.evaluate(
            posts[row.after - 1], permuted(split.test, row.task - 1, 0)
        )
        assert row.nll == pytest.approx(scores["nll"], rel=1e-2)
    last = results.tasks[results.tasks["after"] == 3]
    assert results.scores["nll"].item() == pytest.approx(last["nll"].mean())


def test_a_progressive_arm_forgets_nothing(run):
    results = run(SEQUENCE.replace(', link = "probit"', "") + "progressive = true")
    assert results.tasks.groupby("task")["nll"].nunique().tolist() == [1, 1, 1]
    assert results.scores["forgetting"].item() == 0 and results.tasks["nll"].nunique() == 3


def test_ctrl_c_leaves_no_short_column_in_the_cache(run, monkeypatch):
    advance, draws = Chains.advance, iter(range(1000))

    def interrupted_once(chains):
        if next(draws) == 1:
            raise KeyboardInterrupt
        return advance(chains)

    monkeypatch.setattr(Chains, "advance", interrupted_once)
    sizes = "num_chains = 1, num_samples = 3, warmup_steps = 0, steps_per_sample = 1"
    with pytest.raises(KeyboardInterrupt):
        run(
            'permutations = 2\nreport = false\ndata = [{ source = "mnist", per_class = 2 }]\n'
            f'[[methods]]\nmethod = {{ type = "SGHMC", {sizes}, step_size = 1e-4 }}\n'
            "progressive = true"
        )


def test_each_task_moves_all_channels_of_every_image_alike():
    x = torch.arange(16.0).reshape(4, 4).expand(2, 3, 4, 4)
    first, second, third = (permuted((x, None), task, 0)[0] for task in range(3))
    assert torch.equal(first, x) and not torch.equal(second, third)
    assert (second == second[0, 0]).all() and second[0, 0].unique().numel() == 16


def test_steps_and_accuracy_serve_data_sets_of_any_size(run):
    sizes = [
        f'{{ source = "mnist", name = "{n}", per_class = {n}, valid_fraction = 0.2 }}'
        for n in (1, 20)
    ]
    results = run(
        f'steps = 7\nchoose_by = "accuracy"\nreport = false\ndata = [{", ".join(sizes)}]\n'
        '[[methods]]\nmethod = { type = "MAP", batch_size = 20 }\ngrid.method.lr = [1e-9, 0.03]'
    )
    assert list(results.scores["gradient_steps"]) == [7, 9]
    assert list(results.scores["choice"]) == ["method.lr=0.03"] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRANSFER.replace("half = 2, ", ""), "could share rows"),
        (TRANSFER + "transfer = false", "no earlier task"),
        (TRANSFER + "progressive = true", "needs 'permutations'"),
        (TRANSFER.replace(f"method = {LAPLACE} }}", 'method = "map" }'), "fitted by map"),
        (TRANSFER.replace("half = 1 }", "half = 1 }, pretrained = true"), "for Timm"),
        ('choose_by = "bound"' + TRANSFER, r"needs a \[certificate\]"),
        ("temperatures = [0]" + TRANSFER, "positive"),
        ("certificate = {}" + TRANSFER + '[[methods]]\nmethod = "map"', "Laplace or VI"),
        ("steps = 5" + TRANSFER + '[[methods]]\nmethod = "map"', "needs a batch_size"),
        ("rotations = [30]" + SEQUENCE, "does not go with"),
        (SEQUENCE.replace('"Isotropic"', '"Centered"'), "move that to an arm"),
    ],
    ids=range(11),
)
def test_mistakes_stop_the_study_before_any_training(run, fits, text, message):
    with pytest.raises(pb.PyroBNNError, match=message):
        run(text)
    assert not fits


@pytest.fixture
def tiny_timm(monkeypatch):
    """Stand a small untrained ResNet in for the download."""
    timm = pytest.importorskip("timm")
    create, sizes = timm.create_model, {"channels": (4, 4, 4, 4), "num_classes": 7}
    monkeypatch.setattr(timm, "create_model", lambda name, **_: create(name, **sizes))
    timm_net._pretrained.cache_clear()
    yield "test_resnet.r160_in1k"
    timm_net._pretrained.cache_clear()


def test_a_timm_network_cut_in_two_is_the_same_function(tiny_timm):
    x = torch.rand(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    whole, tail = (timm_net.timm_network(tiny_timm, 7, 16, start) for start in (None, "layer4"))
    expected = whole(timm_net.encode(x, tiny_timm))
    torch.testing.assert_close(tail(timm_net.encode(x, tiny_timm, "layer4")), expected)
    assert {name.split(".")[0] for name, _ in tail.named_parameters()} == {"layer4", "fc"}
    with pytest.raises(pb.IncompatibleError, match="Name a whole stage"):
        timm_net.timm_network(tiny_timm, 7, 16, "layer4.0.conv2")
    with pytest.raises(pb.SettingError, match="no pretrained network"):
        timm_net.timm_network("hf-hub:someone/something", 7, 16)


def test_a_timm_source_reads_no_labels_and_its_files_import_nothing(
    run, fits, tiny_timm, tmp_path, monkeypatch
):
    run(f"""
report = false
data = {{ source = "mnist", half = 2 }}
models = {{ net = {{ type = "Timm", name = "{tiny_timm}", start = "layer4" }} }}

[transfer]
data = {{ source = "mnist", half = 1 }}
method = {{ type = "Laplace", structure = "kron" }}
prior = {{ "layer4.0.conv2" = {{ type = "Isotropic", scale = 1 }}, "*" = {{ type = "Frozen" }} }}
pretrained = true

[[methods]]
method = {{ type = "MAP", epochs = 2 }}
prior.fc.type = "Isotropic"
prior."*".type = "Learned"
""")
    source, target = fits
    x, y = source["data"]
    assert torch.equal(y, source["model"].network({}, x).argmax(1))
    assert [call["model"].network.module.fc.out_features for call in fits] == [7, 3]
    assert [block.name for block in target["model"].random_blocks()] == ["layer4.0.conv2", "fc"]
    monkeypatch.setitem(sys.modules, "timm", None)
    for path in Path(tmp_path).glob("out/cache/fits/*"):
        with pytest.raises(pb.FormatError, match="Pass the architecture"):
            pb.load(path)


def test_the_report_gets_the_certificates_that_were_scored(run, monkeypatch):
    given = {}

    def report(posts, data, path, **options):
        given.update(options["certificates"])
        Path(path).write_text("")

    monkeypatch.setattr(pb.diagnostics, "report", report)
    results = run("certificate.num_samples = 5" + TRANSFER.replace("report = false", ""))
    assert given["learned"].bound == results.scores["bound"].item()
