"""Where a new store's files go: a folder, or a zip file. Both take them from several threads."""

import os
import threading
import zipfile
from pathlib import Path
from typing import Protocol

from nbkit.files._system import start_writeback
from nbkit.weights._chunks import Parts

# Smaller writes are left for the system to gather.
_WRITEBACK_BYTES = 2**20


class Sink(Protocol):
    def add_folder(self, key: str) -> None: ...
    def write(self, key: str, parts: Parts) -> None: ...
    def close(self) -> None: ...


class FolderSink:
    def __init__(self, path: Path) -> None:
        path.mkdir()
        self._root = str(path)

    def add_folder(self, key: str) -> None:
        os.mkdir(f"{self._root}/{key}")

    def write(self, key: str, parts: Parts) -> None:
        with open(f"{self._root}/{key}", "xb", buffering=4096) as file:
            file.writelines(parts)
            if len(parts[0]) >= _WRITEBACK_BYTES:
                file.flush()
                start_writeback(file.fileno())

    def close(self) -> None:
        """Every file is closed already."""


class ZipSink:
    def __init__(self, path: Path) -> None:
        self._file = open(path, "xb")  # noqa: SIM115
        self._archive = zipfile.ZipFile(self._file, "w")
        self._lock = threading.Lock()

    def add_folder(self, key: str) -> None:
        """A zip file's folders are implied by its members."""

    def write(self, key: str, parts: Parts) -> None:
        info = zipfile.ZipInfo(key)
        info.external_attr = 0o100644 << 16
        with self._lock, self._archive.open(info, "w") as member:
            member.writelines(parts)
        if len(parts[0]) >= _WRITEBACK_BYTES:
            start_writeback(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self._archive.close()
