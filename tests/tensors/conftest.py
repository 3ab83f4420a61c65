from tests.tensors.places import cupy, places

__all__ = ["cupy", "places"]
