"""The check of `--device`, made once before any work so that no fit has to fail on it."""

import torch

from pyrobnn.errors import SettingError


def check_device(device: str | None) -> None:
    """Raise unless `device` is None or one that tensors can be put on here."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise SettingError(f"The device {device!r} cannot be used here: {reason}") from None
