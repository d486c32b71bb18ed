"""Optimisers for a training loop of your own, which end in a posterior."""

import glob
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError, IncompatibleError, SettingError
from pyrobnn.inference.ivon.update import Update
from pyrobnn.inference.training.tempering import affordable_temperature
from pyrobnn.models import BNN, Frozen, Isotropic, Likelihood
from pyrobnn.models.sites import Values
from pyrobnn.network.copying import COMPILED
from pyrobnn.posterior import MeanFieldPosterior, Posterior, Record
from pyrobnn.settings import Count, Positive, Share, check

__all__ = ["IVON"]

Group = dict[str, Any]


class IVON(torch.optim.Optimizer):
    """The update of `pyrobnn.IVON`, in place of AdamW. The loss must be a mean over `num_data`.

    With `step(closure)`, the parameters hold a draw within the closure, and the mean outside it.
    With a bare `step()`, or gradients that were accumulated before it, they hold the next draw from
    one step to the next, until the last step or `eval()`. All ranks of `DistributedDataParallel`
    draw alike. The state is float32 or better.

    Args:
        params: Parameters, or groups that may each have an `lr` and a `prior_scale`.
        num_data: How many rows the loss averages over in an epoch, or tokens if it averages those.
        num_steps: How often `step` will be called.
        lr: The rate, as for SGD. Left out, each weight's follows its gradients, and a group's "lr"
            is a factor on that, which falls along a cosine unless a scheduler drives it.
        prior_scale: Each weight's prior is N(0, prior_scale²). Left out, it is 1.
        temperature: Multiplies the variances. Left out, 1 unless weights are many for the rows.
        hessian: The first curvature h₀. Left out, it is set from the first gradients.
        beta2: The curvature's momentum. Left out, it follows `num_steps`.
        seed: Chooses the draws.
    """

    def __init__(
        self,
        params: Iterable[Any],
        *,
        num_data: int,
        num_steps: int,
        lr: float | None = None,
        prior_scale: float | None = None,
        temperature: float | None = None,
        hessian: float | None = None,
        beta2: float | None = None,
        seed: int = 0,
    ) -> None:
        given = {"temperature": temperature, "hessian": hessian}
        for name, value in (given | {"lr": lr, "prior_scale": prior_scale}).items():
            check(name, value, Positive | None)
        check("num_data", num_data, Count)
        check("num_steps", num_steps, Count)
        check("beta2", beta2, Share | None)
        given |= {"num_data": num_data, "num_steps": num_steps, "beta2": beta2, "seed": seed}
        counts = {"step": 0, "own_lr": lr is None, "holds_draws": False}
        super().__init__(
            params, given | counts | {"lr": lr or 1.0, "prior_scale": prior_scale or 1}
        )
        self._is_drawn = False

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, whose own `lr` is a rate as for SGD."""
        super().add_param_group(
            {"own_lr": False} | param_group if "lr" in param_group else param_group
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Update from the gradients, which `closure` computes if it is given; return its loss."""
        groups, loss = self._groups(), None
        is_open = closure is None or any(p.grad is not None for _, some, _ in groups for p in some)
        if closure is not None:
            if not is_open and not self._is_drawn:
                self._put(drawn=True)
            try:
                with torch.enable_grad():
                    loss = closure()
            except BaseException:
                self._put(drawn=False)
                raise
        for group, weights, update in groups:
            state = self._state(weights, update)
            slopes = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in weights]
            gradient = torch.cat([slope.flatten() for slope in slopes]).to(state["mean"])
            lr, done = float(group["lr"]), group["step"] / group["num_steps"]
            if group["own_lr"] and "initial_lr" not in group:
                if done >= 1:
                    raise SettingError(
                        f"IVON's rate has fallen to 0 after num_steps={group['num_steps']} steps. "
                        f"Give num_steps as the number of all steps, over all epochs."
                    )
                lr *= (1 + math.cos(math.pi * done)) / 2
            group["step"], group["holds_draws"] = group["step"] + 1, is_open
            update.step(state, gradient, group["step"], lr, group["own_lr"])
        self._put(drawn=self._goes_on())
        if closure is not None:
            self.zero_grad()  # so that gradients found at the next step are accumulated ones
        return loss

    def eval(self) -> None:
        """Put the mean into the parameters, for validation or to save the network."""
        if self._is_drawn:
            self._put(drawn=False)

    def train(self) -> None:
        """Reverse `eval`."""
        if not self._is_drawn and self._goes_on():
            self._put(drawn=True)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state, which also sets the parameters."""
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for weight, key in zip(group["params"], saved["params"], strict=True):
                if own := state_dict["state"].get(key):  # torch has cast it to the weight's dtype
                    self.state[weight] = {n: t.to(weight.device, copy=True) for n, t in own.items()}
        self._put(drawn=self._goes_on())

    def posterior(self, net: nn.Module, *, likelihood: Likelihood) -> Posterior:
        """Return the posterior of `net`, whose parameters are left at the mean.

        Args:
            net: The network that was trained. Weights that this optimiser lacks are frozen.
            likelihood: The one that the loss stood for, such as `Categorical()` for cross-entropy.
                A regression's needs its noise scale.
        """
        self.eval()
        net = net.module if isinstance(net, nn.parallel.DistributedDataParallel) else net
        names = {
            weight: name.replace(f"{COMPILED}.", "") for name, weight in net.named_parameters()
        }
        groups, priors, loc, scale = self._groups(), {}, {}, {}
        if not groups or not groups[0][0]["step"]:
            raise SettingError("IVON has taken no step yet, so it has no posterior.")
        for group, weights, update in groups:
            state = self._state(weights, update)
            flat = torch.stack([state["mean"], update.scale(state)])
            if not flat.isfinite().all():
                raise DivergenceError("Training diverged. Lower lr, or leave it out.")
            for weight, pair in zip(
                weights, flat.split([w.numel() for w in weights], 1), strict=True
            ):
                if (name := names.get(weight)) is None:
                    raise IncompatibleError("The optimiser has parameters that net does not have.")
                priors[glob.escape(name)] = Isotropic(group["prior_scale"])
                loc[name], scale[name] = (part.view(weight.shape).clone() for part in pair)
        model = BNN(net, priors | {"*": Frozen()}, likelihood=likelihood).with_weights(loc)
        if likelihood.task == "regression" and likelihood.sites(model.network.like.new_zeros(1, 2)):
            raise IncompatibleError(
                f"Your loop learned nothing of the noise of {likelihood!r}. Give the scale that "
                f"its loss assumed, as in Gaussian(scale=0.5)."
            )
        posterior, (first, _, update) = MeanFieldPosterior(model, (), (1,), loc, scale), groups[0]
        settings = {"type": "IVON", "temperature": update.temperature}
        posterior.record = Record(
            method="ivon",
            settings=settings,
            num_data=first["num_data"],
            gradient_steps=first["step"],
            num_parameters=posterior.count_parameters(),
        )
        return posterior

    def _groups(self) -> list[tuple[Group, list[Tensor], Update]]:
        trained = [[p for p in group["params"] if p.requires_grad] for group in self.param_groups]
        size, groups = sum(weight.numel() for weights in trained for weight in weights), []
        for at, (group, weights) in enumerate(zip(self.param_groups, trained, strict=True)):
            rows = group["num_data"]
            update = Update(
                **{key: group[key] for key in ("num_data", "num_steps", "hessian", "beta2")},
                temperature=group["temperature"] or affordable_temperature(rows, size),
                decay=1 / (rows * group["prior_scale"] ** 2),
                size=size,
                seed=seeds.derive(group["seed"], at),
            )
            groups += [(group, weights, update)] * bool(weights)
        return groups

    def _state(self, weights: list[Tensor], update: Update) -> Values:
        """Return a group's flat state, which is kept under its first parameter."""
        if not self.state[weights[0]]:
            mean = torch.cat([weight.detach().flatten() for weight in weights])
            self.state[weights[0]] = update.init(
                mean.to(torch.promote_types(mean.dtype, torch.float32))
            )
        return self.state[weights[0]]

    def _goes_on(self) -> bool:
        return any(g["holds_draws"] and g["step"] < g["num_steps"] for g in self.param_groups)

    @torch.no_grad()
    def _put(self, *, drawn: bool) -> None:
        for group, weights, update in self._groups():
            state = self._state(weights, update)
            flat = update.draw(state, group["step"]) if drawn else state["mean"]
            if not drawn:
                state["noise"].zero_()
            parts = zip(flat.split([weight.numel() for weight in weights]), weights, strict=True)
            torch._foreach_copy_(weights, [part.view(weight.shape) for part, weight in parts])
        self._is_drawn = drawn
