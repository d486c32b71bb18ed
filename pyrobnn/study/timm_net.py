"""A pretrained network from timm as a study's `[net]`, with its first layers run only once.

It is no built-in network, so a saved posterior cannot name it: `load` must be handed the net.
"""

import copy
import functools
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.seeds import seeded
from pyrobnn.settings import suggest

TIMM = "Timm"

_BATCH_SIZE = 64


def timm_network(
    name: str, num_classes: int, image_size: int, start: str | None = None
) -> nn.Module:
    """Return the pretrained network, from the layer `start` on, for the inputs that `encode` makes.

    Args:
        name: As timm lists it, such as "resnet18.a1_in1k".
        num_classes: The head is a new one, unless this is the number that it was trained with.
        image_size: The side of the square images.
        start: The layers that run before this one are taken out. The rest keep their names.
    """
    whole = _pretrained(name)
    net: Any = copy.deepcopy(whole)
    if start is not None:
        x = torch.linspace(-1, 1, 3 * image_size**2).reshape(1, 3, image_size, image_size)
        features, earlier = _run_until(whole, start, x)
        for layer in earlier:
            net.set_submodule(layer, nn.Identity())
        with torch.no_grad():
            try:
                same = torch.allclose(net(features.clone()), whole(x), atol=1e-4)
            except (RuntimeError, AssertionError, ValueError):
                same = False
        if not same:
            raise IncompatibleError(
                f"{name} cannot start at {start!r}, since its later layers need more than that "
                f"layer's input. Name a whole stage, or leave 'start' out."
            )
    if num_classes != net.num_classes:
        net.reset_classifier(num_classes)
    return net.eval()


def encode(images: Tensor, name: str, start: str | None = None) -> Tensor:
    """Standardise images in [0, 1] as the network's own were, and take them up to `start`."""
    whole = _pretrained(name)
    mean, std = (images.new_tensor(whole.pretrained_cfg[key]) for key in ("mean", "std"))
    x = (images - mean[:, None, None]) / std[:, None, None]
    if start is None:
        return x
    return torch.cat([_run_until(whole, start, batch)[0] for batch in x.split(_BATCH_SIZE)])


def trained_classes(name: str) -> int:
    """Return the number of classes that the network was trained on."""
    return _pretrained(name).num_classes


@functools.lru_cache(maxsize=1)
def _pretrained(name: str) -> Any:
    try:
        import timm
    except ImportError:
        raise SettingError("A Timm network needs the timm package: pip install timm") from None
    known = timm.list_pretrained()
    if name not in known:
        raise SettingError(f"timm has no pretrained network {name!r}. {suggest(name, known)}")
    try:
        with seeded(0):
            return timm.create_model(name, pretrained=True).eval()
    except OSError as error:
        raise SettingError(f"timm could not fetch the weights of {name}: {error}") from None


class _Reached(Exception):
    """Ends a forward pass early."""


@torch.no_grad()
def _run_until(net: nn.Module, start: str, x: Tensor) -> tuple[Tensor, list[str]]:
    """Return the input of the layer `start`, and the layers that have finished by then."""
    layers = dict(list(net.named_modules())[1:])
    if start not in layers:
        raise SettingError(f"'start' names no layer: {start!r}. {suggest(start, layers)}")
    inputs: list[Tensor] = []
    finished: list[str] = []

    def stop(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        inputs.append(arguments[0])
        raise _Reached

    def note(name: str, *_: Any) -> None:
        finished.append(name)

    with ExitStack() as hooks, suppress(_Reached):
        hooks.enter_context(layers[start].register_forward_pre_hook(stop))
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(note, name)))
        net(x)
    if not inputs:
        raise SettingError(f"The layer {start!r} is never called, so nothing can start there.")
    return inputs[0], finished
