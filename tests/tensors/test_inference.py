"""One suite for every mix of backend, input device and output device."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import ml_dtypes
import numpy as np
import pytest

import nbkit
from nbkit.errors import DeviceError, InputError, RunError
from tests.models import parsed
from tests.tensors.places import assert_same_bits, get, on_devices, place_of, put, session_on

AFFINE = parsed("""
    affine (float[n, 3] x, float[3] bias) => (float[n, 2] y, int64[2] size, float[n, 3] moved)
    <float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
        moved = Add(x, bias)
        y = MatMul(moved, w)
        size = Shape(x)
    }""")
DOUBLE = parsed("double_it (float[n, m] x) => (float[n, m] y) { y = Add(x, x) }")
X = np.arange(12, dtype=np.float32).reshape(4, 3)
BIAS = np.array([1, 0, -1], np.float32)
Y = (X + BIAS) @ np.arange(1, 7, dtype=np.float32).reshape(3, 2)


@on_devices(2, computing=True)
def test_any_mix_of_backend_input_and_output_gives_the_right_answer(places):
    backend, other = places
    for output_device in dict.fromkeys(("cpu", *places)):
        with session_on(backend, output_device=output_device) as session:
            for origin in dict.fromkeys(("cpu", *places)):
                results = session.run(AFFINE, {"x": put(X, origin), "bias": put(BIAS, other)})
                assert [place_of(value) for value in results.values()] == [output_device] * 3
                assert_same_bits(results["y"], Y)
                assert_same_bits(results["size"], np.array([4, 3]))


@on_devices(1, computing=True)
def test_outputs_survive_later_runs_and_the_session_and_do_not_hold_it(places):
    (device,) = places
    session = session_on(device, output_device=device)
    outputs = [session.run_simple(DOUBLE, put(X + step, device)) for step in range(4)]
    compiled = weakref.ref(session._cache.get(DOUBLE).runner.session)
    session.close()
    assert compiled() is None
    gc.collect()
    session_on(device).run_simple(DOUBLE, -X)
    for step, output in enumerate(outputs):
        assert_same_bits(output, 2 * (X + step))


@on_devices(1, computing=True)
def test_an_output_feeds_the_next_run_of_any_session(places):
    (device,) = places
    first, second = (session_on(device, output_device=device) for _ in range(2))
    assert_same_bits(second.run_simple(DOUBLE, first.run_simple(DOUBLE, X)), 4 * X)


@on_devices(1, computing=True)
def test_an_output_that_is_an_input_or_a_weight_is_memory_of_its_own(places):
    (device,) = places
    model = parsed(
        "echo (float[3] x) => (float[3] x, float[3] w, float[3] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }"
    )
    session, x = session_on(device, output_device=device), put(BIAS, device)
    for value in session.run(model, {"x": x}).values():
        nbkit.copy_into(np.full(3, 9, np.float32), target=value)
    assert get(session.run(model, {"x": x})["y"]).tolist() == [2, 2, 2]


@on_devices(1, computing=True)
def test_strided_unaligned_empty_and_scalar_inputs_are_read_rightly(places):
    (device,) = places
    session = session_on(device, output_device=device)
    for view in (lambda a: a.T, lambda a: a[::-1], lambda a: a[1:], lambda a: a[:0]):
        x = put(view(X), device) if device == "webgpu" else view(put(X, device))
        assert_same_bits(session.run_simple(DOUBLE, x), 2 * view(X))
    negate = parsed("negate (float x) => (float y) { y = Neg(x) }")
    assert_same_bits(session.run_simple(negate, put(np.array(3, np.float32), device)), np.array(-3, np.float32))


@on_devices(1, computing=True)
def test_bool_float16_and_bfloat16_go_in_and_come_out(places):
    (device,) = places
    session = session_on(device, output_device=device)
    for name, code, dtype in [("bool", 9, bool), ("float16", 10, np.float16), ("bfloat16", 16, ml_dtypes.bfloat16)]:
        model = parsed(f"""
            flip ({name}[n] x) => ({name}[n] y) <float one = {{1}}> {{
                wide = Cast<to = 1>(x)
                flipped = Sub(one, wide)
                y = Cast<to = {code}>(flipped)
            }}""")
        for origin in ("cpu", device):
            y = session.run_simple(model, put(np.array([1, 0, 0]).astype(dtype), origin))
            assert_same_bits(y, np.array([0, 1, 1]).astype(dtype))


@on_devices(1, computing=True)
def test_an_input_that_only_the_cpu_reads_may_be_on_the_device(places):
    (device,) = places
    model = parsed("fold (float[n, 3] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    inputs = {"x": put(X, device), "shape": put(np.array([2, 6]), device)}
    assert_same_bits(session_on(device).run(model, inputs)["y"], X.reshape(2, 6))


@on_devices(1, computing=True)
def test_strings_and_sequences_stay_on_the_host_beside_device_tensors(places):
    (device,) = places
    model = parsed("""
        mixed (float[n, 3] x, string[1] tag) => (float[n, 3] y, string[1] same, seq(float[n, 3]) pair) {
            y = Neg(x)
            same = Identity(tag)
            pair = SequenceConstruct(x, y)
        }""")
    results = session_on(device, output_device=device).run(model, {"x": put(X, device), "tag": ["a"]})
    assert (place_of(results["y"]), results["same"].tolist()) == (device, ["a"])
    assert_same_bits(results["y"], -X)
    assert_same_bits(results["pair"][1], -X)


@on_devices(2, computing=True)
def test_a_transfer_is_an_input(places):
    backend, device = places
    assert_same_bits(session_on(backend).run_simple(DOUBLE, nbkit.to_async(X, device)), 2 * X)


@on_devices(1, computing=True)
def test_device_inputs_are_checked_and_cast_as_host_inputs_are(places):
    (device,) = places
    session = session_on(device, enable_profiling=True)
    with pytest.raises(InputError, match=r"'x' has shape \[3, 4\].*axis 1 must have size 3"):
        session.run(AFFINE, {"x": put(X.T, device), "bias": BIAS})
    with pytest.raises(InputError, match="missing input 'bias'"):
        session.run(AFFINE, {"x": put(X, device)})
    with pytest.raises(InputError, match="must be a dict"):
        session.run(AFFINE, put(X, device))
    results = session.run(AFFINE, {"x": put(X.astype(float), device), "bias": put(BIAS, device)}, outputs="y")
    assert list(results) == ["y"]
    assert_same_bits(results["y"], Y)
    assert len(session.history) == session.stats.total_inferences == 1


@on_devices(1, computing=True)
def test_a_failed_run_names_the_node_and_spares_the_next(places):
    (device,) = places
    model = parsed("add (float[a] x, float[b] z) => (float[a] y) { y = Add(x, z) }")
    session = session_on(device, output_device=device)
    with pytest.raises(RunError, match="at the Add node"):
        session.run(model, {"x": put(BIAS, device), "z": put(BIAS[:2], device)})
    assert_same_bits(session.run(model, {"x": put(BIAS, device), "z": BIAS})["y"], 2 * BIAS)


@on_devices(1, computing=True)
def test_threads_may_copy_and_run_at_once(places):
    (device,) = places

    def work(offset):
        session = session_on(device, output_device=device)
        outputs = [session.run_simple(DOUBLE, nbkit.to(X + offset + step, device)) for step in range(30)]
        return [nbkit.to(output, "cpu")[0, 0] for output in outputs]

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(work, [0, 30, 60]))
    assert np.concatenate(found).tolist() == list(range(0, 180, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_run_waits_for_slow_kernels_on_the_current_stream(own_stream):
    cupy, session = sys.modules["cupy"], session_on("cuda:0", output_device="cuda")
    session.load_model(DOUBLE)
    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null:
        x = cupy.zeros((4096, 4096), np.float32)
        for _ in range(200):
            x += 1
        assert bool((session.run_simple(DOUBLE, x) == 400).all())


def test_a_cupy_array_is_bound_by_pointer_and_never_visits_the_host(cupy):
    x = put(X, "cuda:0")
    session_on("cuda:0", output_device="cuda").run_simple(DOUBLE, x)
    assert cupy.log.runs == [{"x": x.data.ptr}]
    assert [direction for direction, *_ in cupy.log.copies] == ["across"]


def test_a_run_sees_updates_that_are_still_queued_on_any_current_stream(cupy):
    session, x = session_on("cuda:0"), put(X, "cuda:0")
    for value, stream in enumerate([cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)]):
        with stream:
            x.fill(value)
            assert (session.run_simple(DOUBLE, x.T) == 2 * value).all()


def test_an_output_device_with_no_index_is_the_sessions_own(cupy):
    twin = nbkit.Session(**asdict(session_on("cuda:1", output_device="cuda").config))
    assert place_of(twin.run_simple(DOUBLE, X)) == "cuda:1"
    assert place_of(session_on("cuda:1", output_device="cuda:0").run_simple(DOUBLE, X)) == "cuda:0"


def test_a_missing_output_device_is_refused_when_the_session_is_made():
    with pytest.raises(DeviceError, match="'cuda:999' is not available"):
        nbkit.Session(backend="cpu", output_device="cuda:999")


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu), pytest.param("webgpu", marks=pytest.mark.webgpu)]
)
def test_a_session_lists_the_nodes_left_on_the_cpu(device):
    model = parsed("""
        partly (float[2, 2] x) => (float y) {
            [product] square = MatMul(x, x)
            [determinant] y = Det(square)
        }""")
    nodes = session_on(device).cpu_nodes(model)
    assert nodes == [("product", "MatMul")] * (device == "cpu") + [("determinant", "Det")]
    assert nodes[-1].op_type == "Det"
