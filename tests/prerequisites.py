"""What each marker needs, and how to tell that it is missing."""

import shutil
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple


class Marker(NamedTuple):
    needs: str
    missing: Callable[[], str | None]


def missing_modules(*names):
    absent = [name for name in names if find_spec(name) is None]
    return f"{', '.join(absent)} not installed" if absent else None


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def missing_browser():
    return missing_modules("playwright", "jupyterlab") or (None if chromium() else "no chromium on PATH")


def missing_compilers():
    return (
        missing_modules("nvidia") or missing_modules("nvidia.cuda_nvrtc") or (None if shutil.which("g++") else "no g++")
    )


@cache
def missing_gpu():
    if absent := missing_modules("cupy"):
        return absent
    import cupy

    return None if cupy.cuda.is_available() else "CuPy finds no CUDA device"


MARKERS = {
    "browser": Marker("Chromium, Playwright and JupyterLab", missing_browser),
    "gpu": Marker("a CUDA GPU", missing_gpu),
    "hub": Marker("the Hugging Face Hub", lambda: missing_modules("huggingface_hub")),
    "nvrtc": Marker("NVRTC and g++", missing_compilers),
    "slow": Marker("more time or memory than the quick tests take", lambda: None),
    "torch": Marker("PyTorch", lambda: missing_modules("torch", "transformers")),
}
