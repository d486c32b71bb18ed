from pathlib import Path

import pytest

import pyrobnn as pb
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.study import arms, read_study
from pyrobnn.study.datasets import Data, load_split
from pyrobnn.study.model import Model, read_model

ROOT = Path(__file__).resolve().parents[2]
SMALL = 'data = ["diabetes"]\nmethods = ["map"]\n'
VALID = 'data = {source = "diabetes", valid_fraction = 0.2}\n[[methods]]\nmethod = "map"\n'


def shipped(folder):
    return pytest.mark.parametrize("path", sorted((ROOT / folder).glob("*.toml")), ids=str)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "study.toml").write_bytes(text.encode(encoding))
        return read_study(tmp_path / "study.toml")

    return read


@shipped("models")
def test_shipped_models_load(path):
    assert read_model(str(path), ROOT, "a test").name == path.stem


@shipped("inference")
def test_shipped_methods_load(path):
    assert arms.read_arm(str(path), ROOT, "a test").name == path.stem


@shipped("diagnostics")
def test_shipped_studies_load(path):
    assert read_study(path).pairs()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_toml_saved_on_windows_reads_the_same(read, encoding):
    assert read(SMALL.replace("\n", "\r\n"), encoding) == read(SMALL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL + "seed = [1]", "'seed'.*Did you mean 'seeds'"),
        (SMALL + "seeds = 3", "'seeds'.*must be a list"),
        (SMALL + "seeds = [", "not valid TOML"),
        (SMALL + "rotations = [30]", "diabetes is a table"),
        (SMALL + 'models = ["absent.toml"]', "Cannot read.*absent.toml"),
        (SMALL + 'models = {net = {type = "MLP", hiden = [3]}}', "Did you mean 'hidden'"),
        (SMALL + 'models = {prior = {type = "Isotropic", scael = 1}}', "Did you mean 'scale'"),
        (SMALL + '[pretrain]\nmethod = "laplace"', "must be MAP"),
        (SMALL + '[sweep]\nlink = ["probbit"]', r"\[sweep\].*'probit'"),
        ('methods = ["map"]', "needs the key 'data'"),
        ('data = ["diabetis"]\nmethods = ["map"]', "Did you mean 'diabetes'"),
        ('data = {source = "mnist", normalize = "no"}\nmethods = ["map"]', "true or false"),
        ('data = ["diabetes"]\nmethods = ["laplase"]', "Did you mean 'laplace'"),
        ('data = ["diabetes"]\nmethods = ["map", {type = "MAP"}]', "called 'map'"),
        ('data = ["diabetes"]\nmethods = {type = "MAP", epoch = 3}', "Did you mean 'epochs'"),
        (VALID + 'name = "../up"', "cannot name a file"),
        (VALID + "pretrained = true", r"needs \[pretrain\]"),
        (VALID + "grid.method.epoch = [1, 2]", "grid of 'map'.*Did you mean 'epochs'"),
        (VALID + "grid.prior.scale = [1, -1]", "grid of 'map'.*positive"),
        (VALID + "grid.prior.scale = 1", "must list its values"),
        (VALID.replace(", valid_fraction = 0.2", "") + "grid.prior.scale = [1]", "valid_fraction"),
    ],
)
def test_mistakes_are_named_on_reading(read, text, message):
    with pytest.raises(SettingError, match=message):
        read(text)


def test_a_grid_is_the_product_of_its_lists(read):
    prior = 'prior = {"hidden.*" = {type = "Isotropic"}, "*" = {type = "Point"}}\n'
    study = read(
        VALID + prior + 'grid.method.lr = [0.1, 0.2]\ngrid.prior."hidden.*".scale = [1, 2]'
    )
    ((model, arm),) = study.pairs()
    points = [(c.method.lr, c.model.prior["hidden.*"]["scale"]) for c in arm.candidates(model)]
    assert points == [(0.1, 1), (0.1, 2), (0.2, 1), (0.2, 2)]


def test_a_model_with_no_prior_gets_the_one_its_method_needs(read, monkeypatch):
    needed, own = {"type": "LastLayer"}, {"type": "Point"}
    monkeypatch.setattr(pb.MAP, "default_prior", needed)
    (arm,) = read(SMALL).methods
    assert arm.candidates(Model())[0].model.prior == needed
    assert arm.candidates(Model(prior=own))[0].model.prior == own


def test_sizes_come_from_the_data_and_must_agree_with_it():
    split = load_split(Data(source="breast-cancer"), 0)
    for likelihood, outputs in ((None, 2), ({"type": "Bernoulli"}, 1)):
        net = Model(likelihood=likelihood).build(split, 0).network.module
        assert (net.hidden[0].in_features, net.output.out_features) == (30, outputs)
    for model, message in [
        (Model(net={"type": "MLP", "out_features": 3}), "the data needs 2"),
        (Model(net={"type": "LeNet"}), "takes images"),
        (Model(likelihood={"type": "Gaussian"}), "the task is classification"),
    ]:
        with pytest.raises(IncompatibleError, match=message):
            model.build(split, 0)
