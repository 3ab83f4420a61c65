"""`cache_dir`: graphs as ORT has optimized them, kept across restarts.

An entry is a folder named by its key, with the graph, its weights and a checksum of both. It appears by one rename,
so processes can share the directory. It is only ever a shortcut: an entry that fails in any way is built again.
"""

import hashlib
import os
import platform
import re
import shutil
import tempfile
import time
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import google_crc32c

from nbkit import __version__
from nbkit.backends._ort import ort
from nbkit.errors import NbkitError
from nbkit.files._stamp import explain_os_errors
from nbkit.graph._model import Model
from nbkit.graph._parts import Parts
from nbkit.graph._read import read_file
from nbkit.graph._weight import to_raw
from nbkit.runtime._compile import Target, prepare, start_session

# The others compile parts of a graph into forms that ORT cannot write.
SUPPORTED_BACKENDS = ("cpu", "cuda")

_GRAPH, _DATA, _CHECKSUM = "graph.onnx", "weights.bin", "crc32c"
_ENTRY = re.compile(r"nbkit-[0-9a-f]{32}(\.partial-\w+)?")
_ABANDONED_AFTER_SECONDS = 3600


class DiskCache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        with explain_os_errors("use as cache_dir", folder):
            folder.mkdir(parents=True, exist_ok=True)
        self.hits = 0
        self._folder = folder
        self._max_bytes = max_bytes

    def start(self, model: Model, target: Target) -> Any:
        """An ORT session: from the entry if there is a sound one, else compiled, and written down on the way."""
        entry = self._folder / f"nbkit-{_key(model, target)}"
        if entry.exists():
            with suppress(NbkitError, OSError, ValueError):
                session = _load(entry, model.name, target)
                self.hits += 1
                return session
            shutil.rmtree(entry, ignore_errors=True)
        parts = prepare(model, target)
        if parts.nbytes > self._max_bytes:
            return start_session(parts, model.name, target)
        try:
            return self._build(entry, parts, model.name, target)
        except (NbkitError, OSError) as error:
            # If the fault is the model's and not the disk's, it is raised again here.
            session = start_session(parts, model.name, target)
            warnings.warn(f"model {model.name!r} could not be kept in '{self._folder}': {error}", stacklevel=2)
            return session

    def _build(self, entry: Path, parts: Parts, name: str, target: Target) -> Any:
        self._folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f"{entry.name}.partial-", dir=self._folder))

        def save_optimized(options: Any) -> None:
            options.optimized_model_filepath = str(scratch / _GRAPH)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", _DATA)

        try:
            session = start_session(parts, name, target, save_optimized)
            (scratch / _CHECKSUM).write_text(_checksum(read_file(scratch / _GRAPH), scratch, entry.name))
            # This fails if another process has just built the same entry, which serves as well.
            with suppress(OSError):
                scratch.rename(entry)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        self._trim()
        return session

    def _trim(self) -> None:
        """Remove the least recently used entries past the limit, and what killed processes left. Nothing else."""
        entries = []
        for path in self._folder.iterdir():
            if match := _ENTRY.fullmatch(path.name):
                with suppress(OSError):
                    used = path.stat().st_mtime
                    if not match[1]:
                        entries.append((used, sum(file.stat().st_size for file in path.iterdir()), path))
                    elif time.time() - used > _ABANDONED_AFTER_SECONDS:
                        shutil.rmtree(path)
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self._max_bytes:
                shutil.rmtree(path, ignore_errors=True)


def _load(entry: Path, name: str, target: Target) -> Any:
    parts = read_file(entry / _GRAPH)
    for weight in parts.weights.values():
        weight.array()
    if _checksum(parts, entry, entry.name) != (entry / _CHECKSUM).read_text():
        raise ValueError("the checksum differs")
    with suppress(OSError):
        os.utime(entry)

    def as_it_is(options: Any) -> None:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL

    return start_session(parts, name, target, as_it_is)


def _checksum(parts: Parts, folder: Path, key: str) -> str:
    crc = google_crc32c.value(key.encode() + (folder / _GRAPH).read_bytes())
    for weight in parts.weights.values():
        if not weight.is_small:
            crc = google_crc32c.extend(crc, to_raw(weight.read()))
    return f"{crc:08x}"


def _key(model: Model, target: Target) -> str:
    facts = (model._parts.fingerprint, target.backend.name, target.device_index, target.seed, _environment())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@cache
def _environment() -> tuple[str, ...]:
    """An optimized graph is laid out for one build of ORT, and for the vector width of one kind of processor."""
    features = platform.node()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        features = next(line for line in lines if line.startswith(("flags", "Features")))
    return __version__, ort.__version__, ort.get_build_info(), *ort.get_available_providers(), features
