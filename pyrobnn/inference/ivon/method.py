"""IVON as a method of `fit`."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.ivon.update import Update
from pyrobnn.inference.method import Method
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.training.backoff import backing_off
from pyrobnn.inference.training.loop import default_epochs, train, training_mode
from pyrobnn.inference.training.rules import OptimizerRule
from pyrobnn.inference.training.tempering import default_temperature
from pyrobnn.models import BNN, Isotropic
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.models.sites import Values
from pyrobnn.posterior import MeanFieldPosterior, Posterior
from pyrobnn.settings import Count, Positive

_STEPS, _ADAPTER_EPOCHS = 4000, 3


@dataclass(frozen=True, kw_only=True)
class IVON(Method):
    """Fit independent normal weights by the Improved Variational Online Newton method.

    A step costs about one of Adam. `pyrobnn.optim.IVON` is the same for a loop of your own.

    Attributes:
        epochs: Passes over the data. Left out, 3 for adapters, and else enough for 4000 steps.
        batch_size: Left out, the loader's, or all rows if that is cheap, or 128.
        lr: The first rate, as for SGD on the mean loss; it falls along a cosine. Left out, each
            weight's follows the size of its gradients.
        temperature: Multiplies the variances. Left out, it is chosen as for `VI`.
    """

    epochs: Count | None = None
    batch_size: Count | None = None
    lr: Positive | None = None
    temperature: Positive | None = None
    trains_statistics = has_density = True

    def check(self, model: BNN) -> None:
        super().check(model)
        if isinstance(model, PyroModel) or any(site.normal is None for site in model.sites()):
            raise IncompatibleError("IVON needs a BNN with normal priors. Use VI() for this model.")

    def infer(self, problem: Problem) -> Posterior:
        model, size = problem.model, problem.batch_size(self.batch_size)
        temperature = self.temperature or default_temperature(problem, model.num_random)
        if model.network.has_adapters:  # a fan-in says nothing of a factor's size
            model = model.replace(
                plan=model.plan | dict.fromkeys(model.open_blocks(), Isotropic(1.0))
            )
        method, problem = replace(self, temperature=temperature), replace(problem, model=model)
        return backing_off(lambda lr: method._train(problem, size, lr), self.lr, 1.0)

    def _train(self, problem: Problem, size: int, lr: float) -> Posterior:
        problem = replace(problem, model=problem.model.with_weights(weights := problem.start(0)))
        model, rows, target = problem.model, len(problem.rows), problem.target()
        per_epoch = math.ceil(rows / size)
        usual = _ADAPTER_EPOCHS if model.network.has_adapters else default_epochs(per_epoch, _STEPS)
        epochs, temperature = self.epochs or usual, self.temperature
        assert temperature
        update = Update(
            num_data=rows,
            num_steps=epochs * per_epoch,
            temperature=temperature,
            decay=target.precision / rows,
            center=target.center,
            size=target.layout.size,
            seed=problem.seed,
        )
        position = target.initial(weights, problem.pass_size())
        rule = _Rule(update, update.init(position.clone()), self.lr is None)
        generators = [seeds.generator(problem.seed, "batches")]
        gradients = target.gradients(position[None], size, generators, quadratic=False)
        with training_mode(model, problem.from_scratch):
            steps = train(
                position,
                gradients.of_one,
                rule,
                steps=update.num_steps,
                lr=lr,
                label=problem.label,
                checkpoint=problem.checkpoint.next("ivon"),
                state={
                    "gradients": gradients,
                    "buffers": dict(model.network.module.named_buffers()),
                },
            )
        loc, scale = map(target.layout.unflatten, (rule.state["mean"], update.scale(rule.state)))
        model = model.with_weights(model.weights(target.constrain(rule.state["mean"])))
        shapes = problem.target_shape, tuple(problem.probe.output.shape[1:])
        posterior = MeanFieldPosterior(model, *shapes, loc, scale)
        settled = replace(self, epochs=epochs, batch_size=size)
        posterior.record = settled.record(gradient_steps=steps)
        return posterior


class _Rule(OptimizerRule):
    """The update as the training loop takes it, whose parameters then hold each draw."""

    def __init__(self, update: Update, state: Values, own_lr: bool) -> None:
        self._update, self.state, self._own_lr = update, state, own_lr

    def init(self, parameters: Tensor) -> Values:
        return self.state

    def update(
        self, parameters: Tensor, gradient: Tensor, state: Values, step: int, lr: float
    ) -> None:
        self._update.step(state, gradient / self._update.num_data, step, lr, self._own_lr)
        parameters.copy_(self._update.draw(state, step))
