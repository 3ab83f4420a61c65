"""Tensors as ONNX Runtime's `OrtValue`s: views of host memory, and memory on accelerators that CuPy does not serve."""

import ctypes
import math
import sys
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from nbkit.backends._table import BACKENDS
from nbkit.errors import ArgumentTypeError, DeviceError
from nbkit.tensors import _cuda
from nbkit.tensors._device import Device

# ONNX's element types that NumPy lays out as ORT does. ORT packs narrower ones, and has no complex tensors.
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(dtype)
    for code, dtype in {
        1: np.float32,
        2: np.uint8,
        3: np.int8,
        4: np.uint16,
        5: np.int16,
        6: np.int32,
        7: np.int64,
        9: np.bool_,
        10: np.float16,
        11: np.float64,
        12: np.uint32,
        13: np.uint64,
        16: ml_dtypes.bfloat16,
        17: ml_dtypes.float8_e4m3fn,
        18: ml_dtypes.float8_e4m3fnuz,
        19: ml_dtypes.float8_e5m2,
        20: ml_dtypes.float8_e5m2fnuz,
    }.items()
}
ELEMENT_TYPES = {dtype: code for code, dtype in DTYPES.items()}
_STRING = 8


def is_ortvalue(x: object) -> bool:
    """Whether `x` is an `OrtValue`. It never imports ONNX Runtime."""
    return isinstance(x, getattr(sys.modules.get("onnxruntime"), "OrtValue", ()))


def ort_name(device: Device) -> str:
    """What ORT calls that kind of device."""
    return "dml" if device.kind == "directml" else device.kind


def device_of(value: Any) -> Device:
    name = value.device_name()
    return Device("directml" if name == "dml" else name)


def layout(value: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if value.element_type() not in DTYPES:
        raise ArgumentTypeError(
            f"an OrtValue of {value.data_type()} has no array with the same bits. Cast it in the model."
        )
    return tuple(value.shape()), DTYPES[value.element_type()]


def unwrap(value: Any) -> Any:
    """A NumPy or CuPy view of `value` where there can be one, or else `value`."""
    if not value.is_tensor():
        raise ArgumentTypeError(f"expected a tensor, and found an OrtValue of {value.data_type()}.")
    if value.element_type() == _STRING:
        return value.numpy()
    shape, dtype = layout(value)
    if value.device_name() == "cuda":
        return _cuda.wrap(value.data_ptr(), shape, dtype, value)
    if value.device_name() != "cpu":
        return value
    # OrtValue.numpy() refuses bfloat16, and does not keep alive an array that the value was made from.
    memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(value.data_ptr())
    memory.owner = value
    return np.ndarray(shape, dtype, memory)


def on_host(array: Any) -> Any:
    """An `OrtValue` on the memory of a contiguous NumPy array."""
    from nbkit.backends._ort import ort

    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, ELEMENT_TYPES[array.dtype])


@cache
def obstacle(device: Device) -> str | None:
    """Why `device` cannot hold tensors, or None if one has just gone there and come back."""
    from nbkit.backends import _start
    from nbkit.backends._ort import plain_message

    if cause := _start.obstacle(device.kind, device.index):
        return f"{cause}. {BACKENDS[device.kind].install}"
    remedy = f"Keep the tensors on 'cpu': a Session(backend={device.kind!r}) copies them as it runs."
    if device.index:
        return f"ONNX Runtime does not tell which adapter holds a tensor, so only index 0 holds them. {remedy}"
    sent, received = np.arange(1, 4, dtype=np.float32), np.zeros(3, np.float32)
    try:
        value = _allocate(sent.shape, sent.dtype, device)
        copy(sent, value)
        copy(value, received)
    except Exception as error:  # ORT's errors have no base of their own.
        return f"ONNX Runtime gives it no memory that Python can hold: {plain_message(error)} {remedy}"
    return None if (sent == received).all() else f"a tensor came back from it changed. {remedy}"


def require(device: Device) -> None:
    if cause := obstacle(device):
        raise DeviceError(f"device '{device}' is not available: {cause}")


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], device: Device) -> Any:
    require(device)
    return _allocate(shape, dtype, device)


def copy(source: Any, target: Any) -> None:
    """Copy between an accelerator and a contiguous NumPy array, or within an accelerator."""
    from nbkit.backends._ort import ort

    device = device_of(target if is_ortvalue(target) else source)
    if BACKENDS[device.kind].plugin:
        ort.copy_tensors(*([side if is_ortvalue(side) else on_host(side)] for side in (source, target)))
        return
    # copy_tensors serves only plug-ins.
    array = source.numpy() if is_ortvalue(source) else source
    if is_ortvalue(target):
        target.update_inplace(array)
    else:
        np.copyto(target, array)


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any], device: Device) -> Any:
    from nbkit.backends._ort import ort

    if BACKENDS[device.kind].plugin:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, ELEMENT_TYPES[dtype], ort_name(device), device.index)
    return ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype), ort_name(device), device.index)
