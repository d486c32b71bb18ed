"""Changes to images: shifts for testing, and random augmentation for training."""

import torch
from torch import Tensor

from pyrobnn.errors import DataError


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Rotate (N, C, H, W) images anticlockwise about their centres.

    Interpolation is bilinear, and the corners that come into view are zero, so rotate before
    normalising.
    """
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.v2 import functional

    _check_images(images, "Rotation")
    if degrees % 360 == 0:
        return images
    return functional.rotate(images, float(degrees), InterpolationMode.BILINEAR)


def crop_and_flip(images: Tensor, padding: int = 4) -> Tensor:
    """Move each (C, H, W) image by up to `padding` pixels each way, and mirror half of them.

    What comes into view is zero. The draws come from torch's global stream, as in a DataLoader.
    """
    _check_images(images, "Augmentation")
    count, _, height, width = images.shape
    device = images.device
    padded = torch.nn.functional.pad(images, [padding] * 4)
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    which = torch.arange(count, device=device)[:, None, None]
    return padded[which, :, rows[:, :, None], columns[:, None, :]].movedim(3, 1).contiguous()


def _check_images(images: Tensor, action: str) -> None:
    if not isinstance(images, Tensor) or images.ndim != 4:
        shape = tuple(getattr(images, "shape", ())) or type(images).__name__
        raise DataError(f"{action} needs a tensor of images, shaped (N, C, H, W); got {shape}.")
