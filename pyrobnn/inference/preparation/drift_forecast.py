"""Learning a table's `Drift` from the errors that a posterior makes with its clocks stopped.

With the time held at its last value, the errors on the training rows show how the level has moved
over the past. A forecast of that series is what later predictions are offset by.
"""

from dataclasses import replace

import numpy as np
import torch

from pyrobnn.data.tables.copula import spans
from pyrobnn.data.tables.drift import Drift, forecast
from pyrobnn.data.tables.preprocessing import Encoded, Preprocessing
from pyrobnn.data.tables.surrogate import some_rows
from pyrobnn.posterior import Posterior

_MOST_ROWS, _BINS, _FEWEST_BINS, _LABELS_A_BIN = 5000, 48, 8, 20
_DRAWS = 64
_IN_STEP = 0.99  # a rank correlation
_OFFSET_SCALE = 3.0


def learn_drifts(post: Posterior, features: np.ndarray, y: np.ndarray) -> tuple[Drift, ...]:
    """Return the drifts after and before the training rows, which have NaN for gaps."""
    table = post.preprocessing
    assert table is not None
    at = next((span[0] for column, span in spans(table.columns) if column.name == table.time), None)
    if at is None or len(np.unique(features[~np.isnan(features[:, at]), at])) < 2:
        return ()
    timed = np.flatnonzero(~np.isnan(features[:, at]))
    timed = timed[np.argsort(features[timed, at], kind="stable")]
    complete = timed[~np.isnan(features[timed]).any(1)]
    rows = complete if 2 * len(complete) > len(timed) else timed
    rows = rows[some_rows(len(rows), _MOST_ROWS)]
    if not np.ptp(features[rows, at]):
        rows = timed
    drifts = []
    for way in (1, -1):
        times = features[timed[::way], at]
        clocks = _clocks(table, features[timed[::way]], at)
        drift = Drift(end=float(times[-1]), span=float(times[-1] - times[0]), clocks=clocks)
        drifts.append(_forecast(post, drift, features[rows[::way]], y[rows[::way]]))
    return tuple(drifts)


def _clocks(
    table: Preprocessing, features: np.ndarray, time: int
) -> tuple[tuple[float, float, float], ...]:
    """Find the features that move only one way with time, such as a year beside a counter.

    One with just two values may be a switch, and so is only kept within them.
    """
    numbers = (pair for pair in spans(table.columns) if pair[0].kind != "category")
    others = [span[0] for column, span in numbers if not column.is_exposure]
    clocks = [(float(time), float(features[-1, time]), float(features[-1, time]))]
    for at in others:
        times, cells = features[~np.isnan(features[:, at])][:, [time, at]].T
        if at == time or len(np.unique(times)) < 2 or len(levels := np.unique(cells)) < 2:
            continue
        steps = np.diff(cells)
        one_way = len(cells) >= _FEWEST_BINS and ((steps >= 0).all() or (steps <= 0).all())
        if one_way or abs(np.corrcoef(_ranks(times), _ranks(cells))[0, 1]) > _IN_STEP:
            low, high = levels if len(levels) == 2 else (cells[-1], cells[-1])
            clocks.append((float(at), float(low), float(high)))
    return tuple(clocks)


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values), values)


def _forecast(post: Posterior, drift: Drift, features: np.ndarray, y: np.ndarray) -> Drift:
    times, standardizes = drift.horizons(features), post.model.likelihood.standardizes
    x = Encoded(torch.from_numpy(np.nan_to_num(drift.stopped(features))))
    count = _BINS if standardizes else np.clip(len(y) // _LABELS_A_BIN, _FEWEST_BINS, _BINS)
    bins = np.unique(_ranks(times) * count // len(y), return_inverse=True)[1]
    if not bins.any():  # nearly all rows have one time
        bins = (times > times.min()).astype(int)

    def binned(values: np.ndarray) -> np.ndarray:
        return np.bincount(bins, values) / np.bincount(bins)

    if standardizes:
        prediction = post.predict(x, num_samples=_DRAWS)
        errors = y - prediction.mean.numpy(force=True).reshape(-1)
        means, variances, noise = forecast(binned(times), binned(errors)[:, None])
        errors = errors - np.polyfit(times, errors, 1)[0] * times
        # What the errors have beyond the posterior's own spread is added, and none is taken away.
        total = np.square(errors - binned(errors)[bins]).mean() + noise + variances
        variance = prediction.std.square().numpy(force=True)
        variance = variance.clip(None, np.quantile(variance, 0.95, method="lower")).mean()
        variances = np.maximum(total - variance, variances - variances[0])
    else:
        levels = _offsets(post, x, torch.from_numpy(y), torch.from_numpy(bins))
        means, variances, _ = forecast(binned(times), levels)
        if (
            width := levels.shape[1]
        ) > 1:  # logits' offsets sum to zero, and independent ones don't
            variances = variances * width / (width - 1)
        reach = 2 * np.ptp(levels, axis=0)  # outputs may go through an exponential
        means, variances = means.clip(-reach, reach), np.minimum(variances, reach**2)
    centres, spreads = (
        tuple(map(tuple, variance.T.tolist())) for variance in (means, np.sqrt(variances))
    )
    return replace(drift, means=centres, spreads=spreads)


def _offsets(post: Posterior, x: Encoded, y: torch.Tensor, bins: torch.Tensor) -> np.ndarray:
    """Return the most probable offset in each bin, of all logits or else of the first output."""
    from scipy.optimize import minimize

    likelihood = post.model.likelihood
    outputs, values = post.drawn_outputs(x, int(np.prod(post.draw_shape(_DRAWS))), 0)
    output, sites = outputs.double().mean(0), {n: v.double().mean(0) for n, v in values.items()}
    y = y.to(output) if y.is_floating_point() else y.to(output.device)
    y, size = likelihood.align(output, y), output[0].numel()
    shape = int(bins.max()) + 1, size if post.task == "classification" else 1
    scale = max(_OFFSET_SCALE, float(output.std()))

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            offsets = output.new_tensor(flat).requires_grad_()
            moved = torch.nn.functional.pad(offsets.reshape(shape)[bins], (0, size - shape[1]))
            fit = likelihood.log_prob(output + moved.reshape(output.shape), y, sites).sum()
            value = ((offsets / scale).square().sum() / 2 - fit) / len(y) * shape[0]
            return value.item(), torch.autograd.grad(value, offsets)[0].numpy(force=True)

    return minimize(loss, np.zeros(np.prod(shape)), jac=True, method="L-BFGS-B").x.reshape(shape)
