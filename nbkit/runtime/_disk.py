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
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from nbkit.backends._cores import usable_cores
from nbkit.backends._ort import ort
from nbkit.errors import FileError, NbkitError
from nbkit.files._stamp import explain_os_errors
from nbkit.graph._model import Model
from nbkit.graph._parts import Parts
from nbkit.graph._walk import subgraphs
from nbkit.graph._write import MAX_SINGLE_FILE_BYTES
from nbkit.runtime._compile import Target, prepare, session_options, start_on, start_session

# The others compile parts of a graph into forms that ORT cannot write.
SUPPORTED_BACKENDS = ("cpu", "cuda")

# Part of every key: change it when entries, or the graphs that `prepare` gives ORT, change.
_LAYOUT = "1"
_GRAPH, _CHECKSUM = "graph.onnx", "checksum"
_BLOCK_BYTES = 1 << 22
# Up to this version ORT copies the weights from the buffer that it is given, so the buffer can go.
_LAST_ORT_THAT_COPIES = (1, 26)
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
            with suppress(Exception):  # ORT's errors have no base of their own.
                session = _load(entry, target)
                self.hits += 1
                return session
            shutil.rmtree(entry, ignore_errors=True)
        parts = prepare(model, target)
        if parts.nbytes > min(self._max_bytes, MAX_SINGLE_FILE_BYTES if _is_one_file(parts) else self._max_bytes):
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
        data = f"{_GRAPH}.{entry.name[-8:]}.data"

        def save_optimized(options: Any) -> None:
            options.optimized_model_filepath = str(scratch / _GRAPH)
            if not _is_one_file(parts):
                options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data)

        try:
            session = start_session(parts, name, target, save_optimized)
            (scratch / _CHECKSUM).write_text(_read(scratch, entry.name)[2])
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


def _is_one_file(parts: Parts) -> bool:
    """ORT takes only the main graph's weights from memory, so a model with subgraphs keeps all of its own inside."""
    return any(graph.node for node in parts.skeleton.graph.node for graph in subgraphs(node))


def _load(entry: Path, target: Target) -> Any:
    graph, data, checksum = _read(entry, entry.name)
    if checksum != (entry / _CHECKSUM).read_text():
        raise FileError(f"'{entry}' is damaged.")
    with suppress(OSError):
        os.utime(entry)
    options = session_options(target)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    options.add_session_config_entry("session.prepack.enable_parallel", "1")
    for name, buffer in data.items():
        options.add_external_initializers_from_files_in_memory([name], [buffer], [buffer.size])
    session = start_on(target, graph, options)
    if tuple(map(int, ort.__version__.split(".")[:2])) > _LAST_ORT_THAT_COPIES:
        session.nbkit_weights = data
    return session


def _read(folder: Path, key: str) -> tuple[bytes, dict[str, NDArray[np.uint8]], str]:
    """The graph, its data by file name, and their checksum. Mapped data would kill the process if it were cut."""
    graph = (folder / _GRAPH).read_bytes()
    data, checksums = {}, [key, google_crc32c.value(graph)]
    for path in folder.glob("*.data"):
        if size := path.stat().st_size:
            data[path.name] = buffer = np.empty(size, np.uint8)
            with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
                checksums += pool.map(partial(_read_block, path, buffer), range(0, size, _BLOCK_BYTES))
    return graph, data, hashlib.sha256(repr(checksums).encode()).hexdigest()


def _read_block(path: Path, buffer: NDArray[np.uint8], start: int) -> int:
    block = buffer[start : start + _BLOCK_BYTES]
    with open(path, "rb") as file:
        file.seek(start)
        file.readinto(block.data)
    return int(google_crc32c.value(block))


def _key(model: Model, target: Target) -> str:
    facts = (model._parts.fingerprint, target.backend.name, target.device_index, target.seed, _environment())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@cache
def _environment() -> tuple[str, ...]:
    """An optimized graph is laid out for one build of ORT, and for the vector width of one kind of processor."""
    features = platform.node()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        features = next(line for line in lines if line.startswith(("flags", "Features")))
    return _LAYOUT, ort.__version__, ort.get_build_info(), *ort.get_available_providers(), features
