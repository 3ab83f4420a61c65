"""The public copies: to a device, or into a tensor that is already there."""

from typing import Any

import numpy as np

from nbkit.errors import DeviceError
from nbkit.tensors import _cuda, _ortvalues
from nbkit.tensors._arrays import as_tensor, device_of, layout, write
from nbkit.tensors._device import Device


def to(x: object, device: str | Device) -> Any:
    """A copy of `x` on `device`: always new memory, in C order, with the same bits."""
    place, source = Device(device), as_tensor(x)
    target = empty(*layout(source), place)
    write(source, target)
    return target


def clone(x: object) -> Any:
    """A copy of `x` on its own device."""
    source = as_tensor(x)
    return to(source, device_of(source))


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], device: Device) -> Any:
    if device.kind == "cpu":
        return np.empty(shape, dtype)
    if device.kind in ("cuda", "pinned"):
        return _cuda.empty(shape, dtype, device)
    if dtype not in _ortvalues.ELEMENT_TYPES:
        raise DeviceError(f"'{device}' cannot hold {dtype}.")
    return _ortvalues.empty(shape, dtype, device)
