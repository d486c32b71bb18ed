"""A small Transformer for sequences of tokens."""

from torch import Tensor, nn

from pyrobnn.data.tables.words import PADDING
from pyrobnn.errors import DataError, SettingError
from pyrobnn.models.nets.base import BuiltIn

_EMBEDDING_SCALE = 0.02  # at torch's 1, a word that is seen a few times stays mostly noise


class TransformerClassifier(BuiltIn):
    """Stock pre-norm encoder layers: int64 tokens (N, length) -> logits (N, out_features).

    The layers are `embedding`, `positions`, `blocks.0`, ..., `norm` and `output`, which reads the
    mean over a row's tokens. Token 0 pads the end of a row. It is masked in attention and left
    out of the mean, so the amount of padding changes nothing. There is no dropout.

    Args:
        vocabulary_size: Tokens run from 0 to one less than this.
        out_features: Classes.
        max_tokens: The longest row.
        width: The size of a token's vector. The feed-forward layers are twice as wide.
        depth: Encoder layers.
        heads: Attention heads, which must divide `width`.
    """

    def __init__(
        self,
        vocabulary_size: int,
        out_features: int = 2,
        *,
        max_tokens: int = 64,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
    ) -> None:
        sizes = {
            "vocabulary_size": vocabulary_size,
            "out_features": out_features,
            "max_tokens": max_tokens,
            "width": width,
            "depth": depth,
            "heads": heads,
        }
        super().__init__(sizes)
        if width % heads:
            raise SettingError(f"width must be a multiple of heads, but they are {width}, {heads}.")
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Embedding(max_tokens, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, out_features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw small embeddings."""
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=_EMBEDDING_SCALE)

    def forward(self, x: Tensor) -> Tensor:
        longest = self.positions.num_embeddings
        if x.is_floating_point() or x.ndim != 2 or not 0 < x.shape[1] <= longest:
            raise DataError(
                f"TransformerClassifier takes rows of 1 to {longest} whole-number tokens, but a "
                f"row of x is {x.dtype} of shape {tuple(x.shape[1:])}."
            )
        places = x.new_ones(x.shape[1]).cumsum(0) - 1
        padded = (x == PADDING) & (places > 0)  # even an empty row has something to attend to
        vectors = self.embedding(x.long()) + self.positions(places)
        for block in self.blocks:
            vectors = block(vectors, src_key_padding_mask=padded)
        kept = ~padded.unsqueeze(-1)
        return self.output((self.norm(vectors) * kept).sum(1) / kept.sum(1))
