"""Texts as rows of word numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

PADDING, UNKNOWN = 0, 1
FIRST_WORD = 2  # the number of the vocabulary's first word

_WORD = re.compile(r"\w+(?=n't)|n't|\w+")


def words(text: str) -> list[str]:
    """Split `text` into lower-case words, with no punctuation. "Isn't" gives "is" and "n't"."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold().replace("’", "'"))


def vocabulary(texts: Iterable[str]) -> tuple[str, ...]:
    """Return the words that occur twice or more, commonest first.

    Those that occur once stay unknown, so that training meets unknown words too.
    """
    counts = Counter(word for text in texts for word in words(text))
    return tuple(sorted((w for w in counts if counts[w] > 1), key=lambda w: (-counts[w], w)))


def encode(texts: Sequence[object], known: Sequence[str], length: int) -> np.ndarray:
    """Number the first `length` words of each text, and pad: int64, (N, length).

    A gap, or a text with no word, is one unknown word.
    """
    numbers = {word: number for number, word in enumerate(known, FIRST_WORD)}
    tokens = np.full((len(texts), length), PADDING, dtype=np.int64)
    for row, text in zip(tokens, texts, strict=True):
        first = words(text)[:length] if isinstance(text, str) else []
        ids = [numbers.get(word, UNKNOWN) for word in first] or [UNKNOWN]
        row[: len(ids)] = ids
    return tokens
