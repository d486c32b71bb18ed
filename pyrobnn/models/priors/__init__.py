"""Priors over a block of weights, one to a file."""

from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.deterministic import Frozen, Point
from pyrobnn.models.priors.expanded import Expanded
from pyrobnn.models.priors.hierarchical import Hierarchical
from pyrobnn.models.priors.iid import IID
from pyrobnn.models.priors.isotropic import Isotropic
from pyrobnn.models.priors.joint_normal import JointNormal
from pyrobnn.models.priors.log_scale import LogScale
from pyrobnn.models.priors.low_rank import LowRank
from pyrobnn.models.priors.matrix_normal import MatrixNormal
from pyrobnn.models.priors.rank_one import RankOne
from pyrobnn.models.priors.scale_mixture import ScaleMixture

__all__ = [
    "IID",
    "PRIORS",
    "Expanded",
    "Frozen",
    "Hierarchical",
    "Isotropic",
    "LogScale",
    "LowRank",
    "MatrixNormal",
    "Point",
    "Prior",
    "RankOne",
    "ScaleMixture",
]

PRIORS: dict[str, type[Prior]] = {
    prior.__name__: prior
    for prior in (
        Isotropic,
        Expanded,
        IID,
        Hierarchical,
        LogScale,
        LowRank,
        RankOne,
        ScaleMixture,
        MatrixNormal,
        JointNormal,
        Point,
        Frozen,
    )
}
