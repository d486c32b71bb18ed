"""What the report advises for any method with Markov chains."""

from collections.abc import Mapping
from typing import Any

from pyrobnn.inference.method import Fault, scaled_call


def chain_remedy(fault: Fault, settings: Mapping[str, Any]) -> str | None:
    """Advise on the sizes that every sampler has."""
    if fault == "underconfident":
        return f"a longer warm-up, as in {scaled_call(settings, warmup_steps=4)}"
    if fault == "unmixed":
        return scaled_call(settings, warmup_steps=4, num_samples=4)
    if fault == "apart":
        return "`MCLMC()` with `fit(..., time_budget=120)` mixes best on up to a few thousand rows"
    return scaled_call(settings, warmup_steps=4) if fault == "stuck" else None
