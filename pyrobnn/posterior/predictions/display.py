"""The first few rows of a prediction, for printing."""

import itertools
from typing import Any

import numpy as np

from pyrobnn.models.display import Printed, Summary

_SHOWN = 5


class PrintedPrediction(Printed):
    """Prints its first entries, under the names of its attributes."""

    def _summary(self) -> Summary:
        prediction: Any = self
        if hasattr(prediction, "log_probs"):
            shape, (best, classes) = prediction.probs.shape, prediction.log_probs.max(-1)
            columns = {"top class": classes, "its probability": best.exp()}
            names: tuple[str, ...] = ("entropy", "mutual_information")
        else:
            shape, columns = prediction.mean.shape, {}
            names = ("mean", "std", "epistemic_std", "aleatoric_std")
        columns |= {name: getattr(prediction, name) for name in names}
        first = columns[names[0]]
        rows = [
            [
                ", ".join(map(str, index)),
                *(f"{column[index].item():.5g}" for column in columns.values()),
            ]
            for index in itertools.islice(np.ndindex(*first.shape), _SHOWN)
        ]
        rows += [["..."] + [""] * len(columns)] * (first.numel() > _SHOWN)
        title = f"{type(prediction).__name__}(shape={tuple(shape)})"
        return Summary(title, table=[["index", *columns], *rows])
