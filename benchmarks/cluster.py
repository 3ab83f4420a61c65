"""Zarr to Zarr inference on a Dask cluster of two processes, beside `run_batched` in one process."""

import tempfile
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import zarr

import nbkit
from benchmarks.timing import print_header, print_ratio, race
from tests.real_models import MINILM
from tests.runtime.cluster import two_workers


def compare(case, model, dims, chunk_rows, folder):
    inputs = zarr.open_group(folder / "inputs.zarr", mode="w")
    for name, array in model.example_inputs(dims=dims).items():
        inputs.create_array(name, data=array, chunks=(chunk_rows, *array.shape[1:]))
    (output,) = (spec.name for spec in model.outputs)
    every_core, one_core = nbkit.Session(backend="cpu"), nbkit.Session(backend="cpu", threads=1)

    def in_process(session):
        session.run_batched(model, inputs, out=zarr.open_group(folder / "local.zarr", mode="w"), progress=False)

    def on_cluster():
        lazy = every_core.run_batched(model, {name: da.from_zarr(array) for name, array in inputs.arrays()})
        lazy[output].to_zarr(folder / "cluster.zarr", overwrite=True)

    contenders = {"dask": on_cluster, "all": lambda: in_process(every_core), "one": lambda: in_process(one_core)}
    times = race(contenders, rounds=3)
    local, cluster = zarr.open_group(folder / "local.zarr")[output], zarr.open_array(folder / "cluster.zarr")
    np.testing.assert_allclose(cluster[:], local[:], atol=1e-5)
    print_ratio(f"{case} : one process on every core", times["dask"], times["all"])
    print_ratio(f"{case} : one process on one core", times["dask"], times["one"])


def main():
    warnings.filterwarnings("ignore", "Sending large graph")
    print_header("onnxruntime", "dask")
    with two_workers(threads=1), tempfile.TemporaryDirectory() as folder:
        dims = {"batch_size": 512, "sequence_length": 64}
        compare("built-in model, 512 × 64 tokens", nbkit.zoo.example(), dims, 32, Path(folder))
        dims = {"batch_size": 384, "sequence_length": 32}
        compare("MiniLM, 384 × 32 tokens", nbkit.load_model(MINILM), dims, 32, Path(folder))


if __name__ == "__main__":
    main()
