"""The prior on the entries of factors, which `LowRank` and `RankOne` take as an argument."""

from dataclasses import replace

from pyrobnn.errors import SettingError
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.iid import IID
from pyrobnn.models.priors.isotropic import Isotropic
from pyrobnn.models.priors.scale_mixture import ScaleMixture
from pyrobnn.network import Block


def check_entries(owner: str, entries: object) -> None:
    """Raise unless `entries` is a prior whose sites are independent numbers."""
    if not isinstance(entries, Isotropic | ScaleMixture | IID):
        raise SettingError(
            f"{owner}(entries=...) must be Isotropic(), ScaleMixture() or IID(), not {entries!r}."
        )


def with_scale(entries: Prior, scale: float) -> Prior:
    """Return `entries`, with `scale` if it is an `Isotropic` that left its own out."""
    return Isotropic(scale) if entries == Isotropic() else entries


def stand_in(block: Block, name: str, shape: tuple[int, ...]) -> Block:
    """Return a block for one tensor of another name and shape, in the same layer."""
    return replace(block, weight=name, bias=None, shape=shape)


def is_matrix(block: Block) -> bool:
    """Tell whether the block's weight is a linear map, as a norm layer's or a bias is not."""
    return block.kind not in ("vector", "frn")
