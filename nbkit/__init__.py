"""A Jupyter workbench for ONNX models.

The names here, and those in the `__all__` of the modules listed here, are the public API. Each is imported on first
use, so `import nbkit` is instant.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from nbkit._version import __version__ as __version__

_MODULES = ("errors", "export", "losses", "optim", "widgets", "zoo")

_HOMES = {
    "Device": "tensors._device",
    "History": "training._history",
    "Model": "graph._model",
    "NbkitError": "errors",
    "Progress": "display._progress",
    "Session": "runtime._session",
    "FormatPreview": "weights._preview",
    "TensorInfo": "weights._reader",
    "TensorSpec": "graph._spec",
    "Trainer": "training._trainer",
    "Transfer": "tensors._transfer",
    "Verification": "weights._open",
    "WeightStore": "weights._open",
    "add_head": "training._head",
    "batches": "training._batches",
    "clone": "tensors._copies",
    "compare": "analysis._compare",
    "copy_into": "tensors._copies",
    "copy_into_async": "tensors._copies",
    "device_of": "tensors._arrays",
    "devices": "tensors._copies",
    "grad": "autodiff._grad",
    "load_model": "graph._sources",
    "load_weights": "weights._open",
    "measure_bandwidth": "tensors._bandwidth",
    "open_weights": "weights._open",
    "register_gradient": "autodiff._registry",
    "preview_formats": "weights._preview",
    "save_weights": "weights._save",
    "profile": "analysis._profiling",
    "sweep": "analysis._sweep",
    "to": "tensors._copies",
    "to_async": "tensors._copies",
    "trace": "analysis._trace",
}

__all__ = sorted([*_HOMES, *_MODULES])

if TYPE_CHECKING:
    from nbkit import errors as errors
    from nbkit import export as export
    from nbkit import losses as losses
    from nbkit import optim as optim
    from nbkit import widgets as widgets
    from nbkit import zoo as zoo
    from nbkit.analysis._compare import compare as compare
    from nbkit.analysis._profiling import profile as profile
    from nbkit.analysis._sweep import sweep as sweep
    from nbkit.analysis._trace import trace as trace
    from nbkit.autodiff._grad import grad as grad
    from nbkit.autodiff._registry import register_gradient as register_gradient
    from nbkit.display._progress import Progress as Progress
    from nbkit.errors import NbkitError as NbkitError
    from nbkit.graph._model import Model as Model
    from nbkit.graph._sources import load_model as load_model
    from nbkit.graph._spec import TensorSpec as TensorSpec
    from nbkit.runtime._session import Session as Session
    from nbkit.tensors._arrays import device_of as device_of
    from nbkit.tensors._bandwidth import measure_bandwidth as measure_bandwidth
    from nbkit.tensors._copies import clone as clone
    from nbkit.tensors._copies import copy_into as copy_into
    from nbkit.tensors._copies import copy_into_async as copy_into_async
    from nbkit.tensors._copies import devices as devices
    from nbkit.tensors._copies import to as to
    from nbkit.tensors._copies import to_async as to_async
    from nbkit.tensors._device import Device as Device
    from nbkit.tensors._transfer import Transfer as Transfer
    from nbkit.training._batches import batches as batches
    from nbkit.training._head import add_head as add_head
    from nbkit.training._history import History as History
    from nbkit.training._trainer import Trainer as Trainer
    from nbkit.weights._open import Verification as Verification
    from nbkit.weights._open import WeightStore as WeightStore
    from nbkit.weights._open import load_weights as load_weights
    from nbkit.weights._open import open_weights as open_weights
    from nbkit.weights._preview import FormatPreview as FormatPreview
    from nbkit.weights._preview import preview_formats as preview_formats
    from nbkit.weights._reader import TensorInfo as TensorInfo
    from nbkit.weights._save import save_weights as save_weights
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _import_module(f"nbkit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'nbkit' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"nbkit.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
