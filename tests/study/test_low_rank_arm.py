from pathlib import Path

from pyrobnn.models import LowRank
from pyrobnn.study.arms import read_arm
from pyrobnn.study.datasets import Data, load_split
from pyrobnn.study.model import Model


def test_the_default_mlp_is_factored_for_low_rank_vi():
    split = load_split(Data(source="breast-cancer"), 0)
    for entry in ("low-rank-vi", {"name": "own", "method": {"type": "VI", "guide": "singular"}}):
        (candidate,) = read_arm(entry, Path(), "a test").candidates(Model())
        model = candidate.model.build(split, 0)
        assert all(isinstance(prior, LowRank) for prior in model.plan.values())
        assert "hidden.0.weight:a" in [site.name for site in model.sites()]
