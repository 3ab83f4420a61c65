import sys

import pytest


@pytest.fixture
def no_tensorrt(monkeypatch):
    for package in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, package, None)
