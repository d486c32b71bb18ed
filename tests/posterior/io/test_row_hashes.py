"""A file is searched byte by byte for the hash of any row, however it might be spelled."""

import base64
import copy
import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import pyrobnn as pb
from pyrobnn.cli import main
from pyrobnn.data.rows.provenance import fingerprints
from pyrobnn.data.rows.rows import digest
from pyrobnn.diagnostics import certify, stack, to_arviz
from tests.posterior.io.test_storage import FIXTURES
from tests.problems import classification

X, Y = classification(300, 2)
A, B, C = ((X[at : at + 100], Y[at : at + 100]) for at in (0, 100, 200))
MAP = pb.MAP(epochs=2)
LAPLACE = pb.Laplace(training=MAP, predictive="sampled")
TABLE = pd.DataFrame(X.numpy(), columns=list("abc")), pd.Series(Y.numpy(), name="y")


def model(prior=None):
    return pb.BNN(pb.MLP(3, 1, hidden=[2]), prior or pb.Isotropic(1.0), likelihood=pb.Bernoulli())


def fit(data, method=LAPLACE, prior=None, **options):
    return pb.fit(model(prior), data, method, **options)


def on_table(method):
    return fit(TABLE, method, preprocessing=pb.Preprocessing.learn(*TABLE, "classification"))


def traces(content, post):
    """Count the rows whose hash is in `content`, raw or in base64."""
    inputs = X if post.preprocessing is None else post.preprocessing.inputs(TABLE[0])
    hashes = fingerprints([inputs]).numpy().astype("<i8")
    for text in re.findall(rb"[A-Za-z0-9+/]{200,}", content):
        for skip in range(4):
            content += base64.b64decode(text[skip:][: (len(text) - skip) // 4 * 4])
    return sum(one.tobytes() in content for one in hashes)


ROUTES = {
    "valid and init": lambda: fit(A, valid=B, init=fit(C)),
    "learned prior": lambda: fit(A, prior=fit(B, valid=C).as_prior()),
    "preprocessing": lambda: on_table(LAPLACE),
    "ensemble": lambda: on_table(pb.Ensemble(method=MAP, size=2)),
    "stack": lambda: stack({"a": stack({"b": fit(A)}, B)}, C),
    "progressive": lambda: pb.fit_progressive(
        model(), A, MAP, valid=B, earlier=pb.fit_progressive(model(), C, MAP)
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_file_has_the_hashes_of_rows_only_on_request(route, tmp_path):
    post, path = ROUTES[route](), tmp_path / "post.safetensors"
    post.save(path)
    assert traces(path.read_bytes(), post) == 0
    assert all(tensor.is_floating_point() for tensor in load_file(path).values())
    assert traces(pickle.dumps(post), post) == 0
    copy.deepcopy(post).save(path, row_hashes=True)
    assert traces(path.read_bytes(), post) == 300
    pb.load(path).save(path)
    assert traces(path.read_bytes(), post) == 0


def test_a_format_1_file_keeps_its_hashes_until_it_is_saved_again(tmp_path):
    old, path = FIXTURES / "v1" / "stack.safetensors", tmp_path / "post.safetensors"
    hashes = [one for name, one in load_file(old).items() if name.startswith("header/")]
    post = pb.load(old)
    assert hashes
    for kept in (True, False):
        post.save(path, row_hashes=kept)
        assert all((one[0].numpy().tobytes() in path.read_bytes()) == kept for one in hashes)
    assert str(post.record.data_digest).encode() in old.read_bytes()
    assert str(post.record.data_digest).encode() not in path.read_bytes()


def test_two_files_do_not_give_away_the_row_by_which_their_data_differ(tmp_path):
    digests, exported = [], []
    for count in (100, 101):
        post, path = fit((X[:count], Y[:count]), MAP), tmp_path / f"{count}.safetensors"
        post.save(path)
        assert pb.load(path).was_fitted_on((X[:count].flip(0), Y[:count].flip(0)))
        assert not pb.load(path).was_fitted_on((X[1 : count + 1], Y[1 : count + 1]))
        with safe_open(path, "pt") as file:
            digests.append(json.loads(file.metadata()["posterior"])["record"]["data_digest"])
        exported.append(json.loads(to_arviz(post, C).posterior.attrs["pyrobnn"])["data_digest"])
    assert exported == digests
    assert (digests[1] - digests[0] - digest((X[100:101], Y[100:101]))) % 2**32


def test_a_file_does_not_recognise_a_lone_validation_row(tmp_path):
    fit(A, valid=(X[100:101], Y[100:101])).save(tmp_path / "post.safetensors")
    known = pb.load(tmp_path / "post.safetensors").model.provenance
    assert known.posterior[1].withheld == (-1,)


def test_after_a_reload_certify_says_what_to_pass(tmp_path):
    def reloaded(post, **options):
        post.save(tmp_path / "post.safetensors", **options)
        return pb.load(tmp_path / "post.safetensors")

    source = fit(A)
    post = fit(B, prior=source.as_prior())
    expected = certify(post, B, num_samples=20)
    for bare in (reloaded(post), fit(B, prior=reloaded(source).as_prior())):
        with pytest.raises(pb.IncompatibleError, match=r"row_hashes=True.*vouch=True"):
            certify(bare, B)
        assert certify(bare, B, vouch=True, num_samples=20).bound == expected.bound
        with pytest.raises(pb.IncompatibleError, match="The prior saw all 100"):
            certify(bare, A, vouch=True)
    assert certify(reloaded(post, row_hashes=True), B, num_samples=20) == expected


def test_a_prior_under_a_fixed_scale_needs_no_hashes(tmp_path):
    post = pb.fit(pb.BNN(nn.Linear(3, 1), pb.Isotropic(1.0), likelihood=pb.Bernoulli()), A, LAPLACE)
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", nn.Linear(3, 1))
    assert certify(loaded, A, num_samples=20) == certify(post, A, num_samples=20)


def test_the_command_line_a_checkpoint_and_a_pickled_estimator_hold_none(tmp_path):
    from pyrobnn.sklearn import BNNClassifier

    TABLE[0].astype(np.float64).assign(y=TABLE[1]).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "map.toml").write_text('type = "MAP"\nepochs = 2')
    out = tmp_path / "post.safetensors"
    arguments = ["--target", "y", "--method", tmp_path / "map.toml", "--out", out]
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *map(str, [tmp_path / "rows.csv", *arguments])])
    assert traces(out.read_bytes(), pb.load(out)) == 0

    post = fit(A, valid=B, checkpoint=tmp_path / "checkpoint")
    files = list((tmp_path / "checkpoint").iterdir())
    assert files and not any(traces(file.read_bytes(), post) for file in files)

    estimator = BNNClassifier(method=MAP).fit(*TABLE)
    content = pickle.dumps(estimator)
    assert traces(content, estimator.posterior_) == 0
    np.testing.assert_array_equal(
        pickle.loads(content).predict(TABLE[0]), estimator.predict(TABLE[0])
    )
    assert torch.is_tensor(estimator.posterior_.preprocessing.fingerprints())
