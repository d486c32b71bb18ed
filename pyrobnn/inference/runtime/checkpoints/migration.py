"""The state of a loop, from the names of one checkpoint format to those of the next.

The JSON says where each tensor is, so tensors keep their old names.
"""

from typing import Any, TypeAlias

from torch import Tensor

Fields: TypeAlias = dict[str, Any]


def from_format_1(header: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """Regroup SGHMC's one kernel, rename SGD's and MAP's state, and fill in what VI lacked."""
    if "done" not in header:  # no loop's file
        return header, tensors
    state = header["state"]["fields"]
    if "kernel" in state:
        state["chains"] = _chains(state.pop("kernel")["fields"], state.pop("first"))
    if "elbo" in state:
        state["elbo"]["fields"] |= {"temperature": 1.0, "speedup": 1.0, "coldest": 1.0}
    if "velocity" in state:
        state["parameters"] = state.pop("position")
    if watch := state.pop("watch", None):
        old = watch["fields"]
        best = [old["position"], *old["buffers"]] if old["best_step"] else []
        state["stopping"] = _group(old, "best_step", best=best, best_loss=old["best"], next_step=0)
    return header, tensors


def _chains(old: Fields, first: Any) -> Fields:
    coefficients = dict(
        zip(("step_size", "decay", "noise_scale"), old["coefficients"], strict=True)
    )
    tuning = ("finders", "step_sizes", "caution", "next_tuning", "lowest_noise")
    stability = _group(old, "safe_position", "safe_potential", "energies")
    return _group(
        old,
        *("position", "steps", "gradients", "noise"),
        first=first,
        state=_group(old, "momentum", **coefficients),
        adaptation=_group(old, *tuning, "heat", "factor_decay", stability=stability),
    )


def _group(old: Fields, *names: str, **further: Any) -> Fields:
    return {"fields": {name: old[name] for name in names if name in old} | further}
