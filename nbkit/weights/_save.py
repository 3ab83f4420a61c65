"""`save_weights`."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from nbkit.display._progress import ProgressOption, Tracker
from nbkit.display._text import list_names
from nbkit.errors import ArgumentError, ArgumentTypeError, FileError, WeightsError
from nbkit.files._replace import replacing_tree
from nbkit.files._stamp import explain_os_errors
from nbkit.weights import _chunks
from nbkit.weights._address import Address, StorageOptions, parse_address
from nbkit.weights._detect import contents, inside_top_folders, is_folder, is_zip, read_body
from nbkit.weights._dtypes import Array
from nbkit.weights._half import is_wide_float, why_float16_ruins
from nbkit.weights._jobs import Job, run_jobs
from nbkit.weights._layout import DOCUMENT, ArrayLayout, choose_chunk_shape, choose_keys
from nbkit.weights._manifest import FORMATS, Manifest, dump_manifest, plain_metadata
from nbkit.weights._native import NativeReader
from nbkit.weights._remote import RemoteTree
from nbkit.weights._sinks import FolderSink, Sink, ZipSink
from nbkit.weights._sources import Source, gather
from nbkit.weights._trees import LocalTree, Tree
from nbkit.weights._upload import require_same_kind, upload
from nbkit.weights._zip import READ_ERRORS, ZipTree

Format: TypeAlias = Literal["default", "compact", "binary"]

_GRAPH_NAME = "nbkit.graph"
_OTHER_FORMATS = (".safetensors", ".npz", ".npy", ".onnx", ".pt", ".pth", ".pkl", ".h5")


def save_weights(
    path: Address,
    mapping: Mapping[str, Any],
    *,
    format: Format = "default",
    metadata: Mapping[str, Any] | None = None,
    progress: ProgressOption = True,
    storage_options: StorageOptions = None,
) -> Path | str:
    """Save named tensors as a Zarr store, and return its path, or its URL as a string.

    `format` is "default" (a folder, exact), "compact" (a folder, with floats rounded to float16 and compressed) or
    "binary" (one zip file, exact). A path that ends in `.zip` gets a zip file in any format. `metadata` is anything
    that JSON holds. `storage_options` go to fsspec.

    The store is read back and flushed to the disk, and only then takes the place of an older one. Nothing other than
    a store or an empty folder is ever replaced.
    """
    return save_store(path, gather(mapping), None, format, metadata, progress, storage_options)


def save_store(
    path: Address,
    sources: dict[str, Source],
    graph: bytes | None,
    format: str,
    metadata: Mapping[str, Any] | None,
    progress: ProgressOption,
    options: StorageOptions,
) -> Path | str:
    """`save_weights`, with a model's graph beside the weights."""
    place = parse_address(path)
    label = str(place)
    if format not in FORMATS:
        raise ArgumentError(f"format must be one of {list_names(FORMATS)}, not {format!r}.")
    if not isinstance(metadata, Mapping | None):
        raise ArgumentTypeError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    zipped = format == "binary" or label.lower().endswith(".zip")
    manifest = Manifest("binary" if zipped and format == "default" else format, {}, plain_metadata(metadata or {}))
    write = partial(_write, manifest, sources, graph, zipped, label, progress)
    if label.lower().endswith(_OTHER_FORMATS):
        raise ArgumentError(f"'{label}' would be a Zarr store with another format's name. End it in .zarr or .zip.")
    if isinstance(place, Path):
        with replacing_tree(place, partial(_require_local_store, label)) as scratch:
            write(scratch)
        return place
    target = RemoteTree.at(place, options)
    with explain_os_errors("write", label), tempfile.TemporaryDirectory() as folder:
        if target.exists():
            _require_store(target, label)
            require_same_kind(target, zipped, label)
        write(scratch := Path(folder, "store"))
        upload(scratch, target, progress)
    return place


def plan(source: Source, key: str, array: Array, compact: bool) -> ArrayLayout:
    """How a tensor is to be stored."""
    chunk_shape = choose_chunk_shape(array.shape, array.itemsize)
    layout = ArrayLayout(source.name, key, array.dtype, array.shape, chunk_shape, compact)
    if compact and is_wide_float(array.dtype):
        layout.kept = "constant" if source.constant else why_float16_ruins(array)
        layout.halved = not layout.kept
    return layout


def _write(
    manifest: Manifest,
    sources: dict[str, Source],
    graph: bytes | None,
    zipped: bool,
    label: str,
    progress: ProgressOption,
    path: Path,
) -> None:
    graph_sources = [] if graph is None else [Source(_GRAPH_NAME, len(graph), partial(np.frombuffer, graph, np.uint8))]
    unique = [*dict.fromkeys(sources.values()), *graph_sources]
    total = sum(source.nbytes for source in unique)
    layouts: dict[Source, ArrayLayout] = {}

    def jobs(sink: Sink) -> Iterator[Job]:
        for source, key in zip(unique, choose_keys(source.name for source in unique), strict=True):
            array = source.fetch()
            layouts[source] = plan(source, key, array, manifest.format == "compact")
            yield from _array_jobs(sink, layouts[source], array)

    with closing(ZipSink(path) if zipped else FolderSink(path)) as sink:
        with Tracker(progress, "Saving weights", total, "B") as tracker:
            run_jobs(jobs(sink), tracker)
        manifest.tensors = {name: layouts[source] for name, source in sources.items()}
        manifest.graph = layouts[graph_sources[0]] if graph_sources else None
        sink.write(DOCUMENT, [document := dump_manifest(manifest)])

    # Reading back catches a tensor that another thread changed between its checksum and its write.
    tree: Tree = ZipTree(LocalTree(str(path)), label) if zipped else LocalTree(str(path))
    reader = NativeReader(tree, label, manifest)
    checks = (job for layout in layouts.values() for job in reader.check_chunks(layout))
    try:
        with Tracker(progress, "Checking the new store", total, "B") as tracker:
            run_jobs(checks, tracker)
        if tree.read(DOCUMENT, 0, len(document) + 1) != document:
            raise WeightsError(f"{DOCUMENT} differs.")
    except WeightsError as error:
        raise FileError(
            f"'{label}' was left as it was, because the new store did not read back as written. Either a tensor was "
            f"changed during the save, or the disk is failing. Found: {error}"
        ) from error


def _array_jobs(sink: Sink, layout: ArrayLayout, array: Array) -> Iterator[Job]:
    def write_chunk(number: int, key: str, part: Array) -> None:
        parts, layout.checksums[number] = _chunks.encode(layout, part)
        sink.write(key, parts)

    sink.add_folder(layout.key)
    lines = (f'  "{field}": {json.dumps(value)}' for field, value in layout.zarr_document().items())
    sink.write(f"{layout.key}/{DOCUMENT}", [("{\n" + ",\n".join(lines) + "\n}\n").encode()])
    for number, (key, index) in enumerate(layout.chunks()):
        layout.checksums.append(0)
        part = array[index]
        yield Job(part.nbytes, partial(write_chunk, number, key, part))


def _require_local_store(label: str, target: Path) -> None:
    if target.is_dir() and Path.cwd().is_relative_to(target):
        raise FileError(f"cannot replace '{label}': it is the working folder. Give a name such as 'weights.zarr'.")
    if not (target.is_dir() or target.is_file()):
        raise FileError(f"cannot replace '{label}': it is not a file or a folder. Choose another path.")
    _require_store(LocalTree(str(target)), label)


def _require_store(tree: Tree, label: str) -> None:
    """Raise unless nothing but saved weights would be lost."""
    refusal = f"'{label}' is not a weight store that nbkit can replace, so it was left as it is"
    advice = "Choose another path, or remove it yourself."
    try:
        if not is_folder(tree):
            if not is_zip(tree.read("", 0, 4)):
                raise FileError(f"{refusal}. {advice}")
            tree = inside_top_folders(ZipTree(tree, label))
        elif not tree.names() or (tree.remote and not contents(tree)):
            return
        arrays, body = read_body(tree, label)
    except (WeightsError, *READ_ERRORS) as error:
        raise FileError(f"{refusal}: {error} {advice}") from error
    if body is None:
        raise FileError(f"{refusal}. {advice}")
    # An unfinished upload has the arrays of two saves. It was checked when it began.
    if arrays is tree:
        entries = [*body["tensors"], body.get("graph")] if isinstance(body.get("tensors"), list) else []
        keys = {DOCUMENT, *(str(entry.get("key")) for entry in entries if isinstance(entry, dict))}
        if strays := [name for name in contents(tree) if name not in keys]:
            raise FileError(
                f"'{label}' was left as it is, because it also holds {list_names(strays)}, which would be lost. "
                "Move that out of the store, or choose another path."
            )
