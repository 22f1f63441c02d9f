"""Accepts PyTorch's tensors without importing PyTorch."""

from typing import Any


def from_torch(value: Any) -> Any:
    """Returns a tensor as a NumPy array, and anything else as it is."""
    if not (hasattr(value, "detach") and hasattr(value, "numpy")):
        return value
    if value.is_floating_point() and value.element_size() < 4:
        value = value.float()  # PyTorch cannot hand bfloat16 to NumPy
    return value.numpy(force=True)
