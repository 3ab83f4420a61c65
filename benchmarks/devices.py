"""Copies beside NumPy's and CuPy's own, and a CuPy-to-CuPy run beside hand-written IOBinding.

The GPU rows appear only where there is a GPU.
"""

import numpy as np
import onnx.numpy_helper
import onnx.parser

import nbkit
from benchmarks.timing import print_header, print_ratio, race
from nbkit.errors import BackendError

SIZE = 64_000_000
TARGET = 1.05
WIDTH, LAYERS, ROWS = 2048, 12, 2048


def compare(case, ours, peer, target=TARGET, rounds=61):
    times = race({"nbkit": ours, "peer": peer}, rounds=rounds)
    print_ratio(case, times["nbkit"], times["peer"], target)


def on_the_host(array):
    target = array.copy()
    compare("`clone`, 64 MB, against `ndarray.copy`", lambda: nbkit.clone(array), array.copy, rounds=101)
    compare(
        "`copy_into`, 64 MB, against `numpy.copyto`",
        lambda: nbkit.copy_into(array, target=target),
        lambda: np.copyto(target, array),
        rounds=101,
    )


def on_cuda(array):
    import cupy

    def waited(function, *arguments, **options):
        return lambda: (function(*arguments, **options), cupy.cuda.get_current_stream().synchronize())

    gpu, other = cupy.asarray(array), cupy.asarray(array)
    for name, host in {"cpu": array.copy(), "pinned": nbkit.to(array, "pinned")}.items():
        peers = {
            f"{name} to cuda": (host, gpu, waited(gpu.set, host)),
            f"cuda to {name}": (gpu, host, waited(gpu.get, out=host)),
        }
        for case, (source, target, peer) in peers.items():
            compare_copies_into(case, source, target, peer)
        compare(f"`to`, {name} to cuda", lambda host=host: nbkit.to(host, "cuda"), waited(cupy.asarray, host))
    compare("`to`, cuda to cpu", lambda: nbkit.to(gpu, "cpu"), gpu.get)
    compare("`clone` on cuda", lambda: nbkit.clone(gpu), waited(gpu.copy))
    compare_copies_into("cuda to cuda", gpu, other, waited(cupy.copyto, other, gpu))
    if "cuda:1" in nbkit.devices():
        far = nbkit.to(array, "cuda:1")
        compare_copies_into("cuda:1 to cuda:0", far, gpu, waited(cupy.copyto, gpu, far))


def compare_copies_into(case, source, target, peer):
    compare(f"`copy_into`, {case}", lambda: nbkit.copy_into(source, target=target), peer)
    compare(f"`copy_into_async`, {case}", lambda: nbkit.copy_into_async(source, target=target).result(), peer)


def perceptron():
    layers = " ".join(f"m{i} = MatMul(h{i}, w) h{i + 1} = Relu(m{i})" for i in range(LAYERS))
    graph = f"perceptron (float[n, {WIDTH}] h0) => (float[n, {WIDTH}] h{LAYERS}) {{ {layers} }}"
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    weight = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return proto


def running_on_cuda():
    import cupy

    session = nbkit.Session(backend="cuda", output_device="cuda")
    model = session.load_model(perceptron())
    raw = session._cache.get(model).runner.session
    x = cupy.ones((ROWS, WIDTH), np.float32)

    def by_hand():
        y = cupy.empty_like(x)
        binding = raw.io_binding()
        binding.bind_input("h0", "cuda", 0, np.float32, x.shape, x.data.ptr)
        binding.bind_output(f"h{LAYERS}", "cuda", 0, np.float32, y.shape, y.data.ptr)
        raw.run_with_iobinding(binding)
        return y

    cupy.testing.assert_array_equal(session.run_simple(model, x), by_hand())
    compare(f"`run`, CuPy to CuPy, {LAYERS} layers of {WIDTH}", lambda: session.run(model, {"h0": x}), by_hand)


def main():
    has_gpu = "cuda:0" in nbkit.devices()
    print_header("numpy", "onnxruntime", *["cupy"] * has_gpu)
    array = np.ones(SIZE // 4, np.float32)
    on_the_host(array)
    if not has_gpu:
        print("\nThere is no CUDA GPU here, so no GPU row was measured.")
        return
    on_cuda(array)
    try:
        running_on_cuda()
    except BackendError as error:
        print(f"\nThe run was not measured: {error}")


if __name__ == "__main__":
    main()
