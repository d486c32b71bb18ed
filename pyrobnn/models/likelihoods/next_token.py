"""The likelihood of a causal language model."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional

from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.classes import Categorical
from pyrobnn.settings import check

IGNORED = -100


@dataclass(frozen=True, repr=False)
class NextToken(Categorical):
    """Token t + 1 ~ Categorical(softmax(output at t)), for logits (rows, tokens, vocabulary).

    Labels are as in transformers: the input's own tokens, with -100 wherever none should count.
    They are shifted as they are read, so the methods here see the label of position t at t.

    Attributes:
        shifted: Whether your labels are the next tokens already.
    """

    class_dim: ClassVar[int] = -1  # type: ignore[misc]
    class_weights: ClassVar[None] = None  # type: ignore[misc]
    ignore_index: ClassVar[int] = IGNORED  # type: ignore[misc]
    shifted: bool = False

    def __repr__(self) -> str:
        return "NextToken(shifted=True)" if self.shifted else "NextToken()"

    def __post_init__(self) -> None:
        check("NextToken(shifted=...)", self.shifted, bool)

    def resolve(self, output: Tensor, y: Tensor | None) -> "NextToken":
        if output.ndim != 3:
            raise DataError(
                f"NextToken() needs logits of shape (rows, tokens, vocabulary), but the output has "
                f"shape {tuple(output.shape)}. For one label a row, use Categorical()."
            )
        return self


def shift(labels: Tensor, by: int) -> Tensor:
    """Move labels (rows, tokens) towards the start, or for a negative `by` back; fill with -100."""
    if labels.ndim != 2:
        raise DataError(
            f"NextToken() needs labels of shape (rows, tokens), not {tuple(labels.shape)}."
        )
    wide = labels if labels.is_floating_point() else labels.long()
    return functional.pad(wide, (-by, by), value=IGNORED)
