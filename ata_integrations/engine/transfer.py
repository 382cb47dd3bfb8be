"""Host-to-device copies that do not wait for the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def copy_to_device(values: ArrayLike, device: torch.device) -> Tensor:
    """Return ``values`` on ``device``. On the CPU the result shares an array's memory."""
    return create_host_tensor(values, device).to(device, non_blocking=device.type == "cuda")


def create_host_tensor(values: ArrayLike, device: torch.device) -> Tensor:
    """Return ``values`` in host memory, which is pinned if ``device`` is a CUDA device."""
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory() if device.type == "cuda" else tensor
