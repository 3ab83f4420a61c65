"""Weights for tests, and comparing them bit for bit."""

import ml_dtypes
import numpy as np

FORMATS = ("default", "compact", "binary")
EXACT_FORMATS = ("default", "binary")


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def numbered(number, size=6):
    """Two tensors that both say which save they come from."""
    return {"first": np.full(size, number, np.float32), "second": np.full((size, 2), number, np.int64)}


def number_of(weights):
    (number,) = {int(value) for name in ("first", "second") for value in np.unique(weights[name])}
    return number


def released():
    """What the stores in `stores/` hold. Every value is exact in float16, but for those that `compact` must keep."""
    embedding = np.arange(12, dtype=np.float32).reshape(3, 4) / 8
    return {
        "embedding.weight": embedding,
        "/enc/w": np.array([[1.5, -2], [np.inf, 0]], np.float64),
        "W": np.array([1, -2, 3], ml_dtypes.bfloat16),
        "w": np.array([-8, 7], ml_dtypes.int4),
        "mask": np.array(-3.4e38, np.float32),
        "none": np.zeros((0, 3), np.int64),
        "big-endian": np.array([1, 256], ">i4"),
        "head.weight": embedding,
    }
