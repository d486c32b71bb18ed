"""Torch's process-wide switches, which one thread at a time may hold."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pyrobnn.errors import SettingError

LOCK = threading.RLock()  # also covers forward mode's levels and the warning filters


@contextmanager
def unfused(recurrent: bool, transforms: bool = False) -> Iterator[None]:
    """Turn off the kernels that would fail, or give another function than the one fitted.

    Fused encoders zero the padded positions, and cuDNN's recurrent layers have no backward pass in
    eval mode. With `transforms`, forward mode, double backward and `vmap` are made to work too.
    """
    with LOCK, ExitStack() as stack:
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if recurrent:
            _set(stack, torch.backends.cudnn, "enabled", False)
        if recurrent and transforms:
            _set(stack, torch.backends.mkldnn, "enabled", False)
        if transforms:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute float32 products with all 24 bits: no autocast, TF32 or bfloat16 inside."""
    with ExitStack() as stack:
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(LOCK)
        backends: Any = torch.backends
        kernels = [backends.cuda.matmul]
        if hasattr(kernels[0], "fp32_precision"):  # from torch 2.9
            library = backends.cudnn if device.type == "cuda" else backends.mkldnn
            kernels = [
                kernels[0] if device.type == "cuda" else library.matmul,
                library.conv,
                library.rnn,
            ]
            coarse = [k for k in kernels if k.fp32_precision not in ("none", "ieee")]
            for kernel in coarse:
                stack.enter_context(LOCK)
                _set(stack, kernel, "fp32_precision", "ieee")
        elif device.type == "cuda" or torch.get_float32_matmul_precision() != "highest":
            stack.enter_context(LOCK)
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            _set(stack, backends.cudnn, "allow_tf32", False)
        yield


def check_device(device: torch.device | str | None) -> None:
    """Raise unless `device` is `None` or one that can hold float64 here."""
    if (default := torch.get_default_device()).type != "cpu":
        raise SettingError(
            f"Torch's default device is {str(default)!r}, but pyrobnn keeps seeds, row numbers and "
            f"draws on the CPU. Call it within `with torch.device('cpu'):`, and pass "
            f"device={str(default)!r} or move the network there."
        )
    try:
        kind = torch.device(device or "cpu").type
        if kind not in ("mps", "meta"):
            torch.empty(0, device=device, dtype=torch.float64)
            return
        reason = "it holds no values" if kind == "meta" else "it has no float64"
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
    raise SettingError(
        f"The device {str(device)!r} cannot be used here: {reason}. Use device='cpu' instead."
    )


def _set(stack: ExitStack, backend: Any, name: str, value: Any) -> None:
    stack.callback(setattr, backend, name, getattr(backend, name))
    setattr(backend, name, value)
