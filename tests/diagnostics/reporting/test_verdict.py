import dataclasses
import re

import numpy as np
import pytest
import torch

from pyrobnn.diagnostics.comparison import assess
from pyrobnn.diagnostics.reporting.verdict import findings, headline
from pyrobnn.errors import PyroBNNWarning
from tests.diagnostics import linear

TRAIN, TEST = linear.regression_rows(200, 0), linear.regression_rows(100, 1)


def faults(post, **others):
    entries = assess({"own": post, **others}, TEST, None, 0)
    return {found.label: str(found) for found in findings(entries) if found.name == "own"}


def test_a_sound_posterior_has_no_fault():
    post = linear.regression_posterior(TRAIN, linear.exact_draws(TRAIN, 4, 250))
    assert faults(post, map=linear.point_posterior(TRAIN)) == {}


@pytest.mark.parametrize(("noise", "label"), [(0.2, "overconfident"), (2.0, "underconfident")])
def test_wrong_intervals_are_named_with_their_direction(noise, label):
    found = faults(linear.point_posterior(TRAIN, noise=noise))
    assert list(found) == [label]
    assert "chance on 100 rows explains 82.0% to 97.0%" in found[label]


@pytest.mark.parametrize(("sharpness", "label"), [(10, "overconfident"), (0.5, "underconfident")])
def test_wrong_confidence_is_named_with_its_direction(sharpness, label):
    train, test = linear.classification_rows(10, 0), linear.classification_rows(500, 1)
    posts = {
        name: linear.classification_posterior(train, sharpness=value, shape=(1, 1), method="map")
        for name, value in (("true", 2), ("off", sharpness))
    }
    assert [(f.name, f.label) for f in findings(assess(posts, test, None, 0))] == [("off", label)]


def test_chains_apart_get_a_longer_run_than_they_had():
    draws = linear.exact_draws(TRAIN, 2, 40) + torch.tensor([0, 0.1])[:, None, None]
    found = faults(linear.regression_posterior(TRAIN, draws))
    assert "Try SGHMC(steps_per_sample=40)." in found["unconverged"]


def test_nearly_converged_chains_converge_at_the_length_that_is_advised():
    post = linear.regression_posterior(TRAIN, linear.exact_draws(TRAIN, 4, 50))
    post.record = dataclasses.replace(post.record, settings={"type": "NUTS", "num_samples": 50})
    advice = faults(post)["nearly converged"]
    assert "R-hat under 1.01 and both over 400" in advice
    length = int(re.search(r"NUTS\(num_samples=(\d+)\)", advice)[1])
    assert faults(linear.regression_posterior(TRAIN, linear.exact_draws(TRAIN, 4, length))) == {}


def test_a_stuck_chain_and_a_short_one_are_told_apart():
    draws = linear.exact_draws(TRAIN, 2, 1)
    assert list(faults(linear.regression_posterior(TRAIN, draws))) == ["too few draws"]
    stuck = faults(linear.regression_posterior(TRAIN, draws.expand(2, 20, 3)))
    assert "never moved" in stuck["unconverged"]


def test_worse_than_map_and_the_records_warnings():
    draws = linear.exact_draws(TRAIN, 1, 20)
    post = linear.regression_posterior(TRAIN, draws, noise=2.0, method="vi", warnings=("Odd.",))
    assert "worse than MAP" not in faults(post)
    found = faults(post, plain=linear.point_posterior(TRAIN))
    assert "worse than MAP" in found
    assert found["warning"] == "own (warning): Odd."


@pytest.mark.parametrize(
    ("errors", "words"),
    [(0.9, "treat the two as tied"), (1.1, "less than twice"), (2.1, "unlikely to be chance")],
)
def test_the_lead_is_set_against_its_standard_error(errors, words):
    (best,) = assess({"slow": linear.point_posterior(TRAIN, seconds=60.0)}, TEST, None, 0)
    (other,) = assess({"quick": linear.point_posterior(TRAIN, seconds=2.0)}, TEST, None, 0)
    gaps = np.tile([1.0, -1.0], 50) + errors / np.sqrt(99)
    scores = dataclasses.replace(other.scores, log_score=best.scores.log_score - gaps)
    text = " ".join(headline([best, dataclasses.replace(other, scores=scores)]))
    assert text.startswith("slow predicts best")
    assert words in text
    assert ("quick is the cheapest" in text) == (errors < 1)


def test_scores_on_training_rows_are_not_called_held_out():
    with pytest.warns(PyroBNNWarning):
        text = " ".join(headline(assess({"map": linear.point_posterior(TRAIN)}, TRAIN, None, 0)))
    assert "200 training rows" in text
    assert "not held out" in text
