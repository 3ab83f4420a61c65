import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbkit
from nbkit import losses
from tests.models import parsed


def passthrough(dims="n, 4", kind="float", opset=18):
    return parsed(f"m ({kind}[{dims}] x) => ({kind}[{dims}] logits) {{ logits = Identity(x) }}", opset)


def loss_and_slope(session, model, x, labels):
    results = session.run(nbkit.grad(model, wrt="x"), {"x": x, "labels": labels})
    return results["loss"], results["x.grad"]


@pytest.mark.parametrize(("rank", "smoothing", "opset"), [(0, 0.0, 18), (1, 0.0, 11), (2, 0.1, 18), (3, 0.5, 21)])
def test_cross_entropy_follows_its_equation_for_any_leading_dims(session, rank, smoothing, opset):
    model = passthrough(", ".join("abcd"[: rank + 1]), opset=opset)
    model = losses.cross_entropy(ignore_index=1, label_smoothing=smoothing)(model)
    onnx.checker.check_model(model.to_proto(), full_check=True)
    gradient = nbkit.grad(model, wrt="x")

    @given(st.lists(st.integers(1, 4), min_size=rank, max_size=rank), st.integers(2, 5), st.integers(0, 99))
    def check(leading, classes, seed):
        rng = np.random.default_rng(seed)
        x, labels = rng.normal(0, 3, (*leading, classes)), rng.integers(classes, size=leading)
        logs = x - np.log(np.exp(x).sum(-1, keepdims=True))
        wanted = np.eye(classes)[labels] * (1 - smoothing) + smoothing / classes
        share = (labels != 1)[..., None] / max((labels != 1).sum(), 1)
        results = session.run(gradient, {"x": x.astype(np.float32), "labels": labels})
        np.testing.assert_allclose(results["loss"], -(share * wanted * logs).sum(), atol=1e-5)
        np.testing.assert_allclose(results["x.grad"], share * (np.exp(logs) - wanted), atol=1e-5)

    check()


def test_binary_cross_entropy_is_exact_at_zero_and_far_from_it(session):
    x, labels = np.float32([[0, 200, -200, 1.5]]), np.float32([[1, 0, 0.25, 1]])
    loss, slope = loss_and_slope(session, losses.binary_cross_entropy()(passthrough()), x, labels)
    np.testing.assert_allclose(loss, (np.log(2) + 200 + 50 + np.log1p(np.exp(-1.5))) / 4, rtol=1e-6)
    np.testing.assert_allclose(slope * 4, [[-0.5, 1, -0.25, -1 / (1 + np.exp(1.5))]], atol=1e-6)


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16), ("double", np.float64)])
def test_mean_squared_error_does_not_overflow_the_models_type(session, kind, dtype):
    model = losses.mean_squared_error()(passthrough(kind=kind))
    loss, slope = loss_and_slope(session, model, np.array([[1000, 2, 3, 4]], dtype), [[0.0, 2, 3, 2]])
    assert loss == 250_001
    assert slope.tolist() == [[500, 0, 0, 1]]


def test_a_target_may_be_an_input_of_the_model(session):
    model = parsed("m (float[n] x) => (float[n] y) { y = Neg(x) }")
    assert session.run(losses.mean_squared_error(target="x")(model), {"x": [1.0, 2.0]})["loss"] == 10


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_never_gives_a_plausible_loss(session, label):
    model = losses.cross_entropy()(passthrough())
    assert not np.isfinite(session.run(model, {"x": np.ones((2, 4), np.float32), "labels": [0, label]})["loss"])


@pytest.mark.parametrize(
    ("loss", "labels"), [(losses.cross_entropy(), [0]), (losses.mean_squared_error(), [[0.0] * 4])]
)
def test_too_few_targets_are_not_broadcast(session, loss, labels):
    with pytest.raises(nbkit.NbkitError, match="Reshape"):
        session.run(loss(passthrough("?, 4")), {"x": np.ones((3, 4), np.float32), "labels": labels})


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: losses.cross_entropy(output="logit")(passthrough()), "Did you mean 'logits'"),
        (lambda: losses.cross_entropy()(passthrough("n, 1")), "binary_cross_entropy"),
        (lambda: losses.mean_squared_error()(passthrough(kind="int64")), "float tensor"),
        (lambda: losses.cross_entropy(label_smoothing=2), "label_smoothing"),
        (lambda: losses.cross_entropy(ignore_index=0.5), "ignore_index"),
    ],
)
def test_a_loss_that_does_not_fit_says_why(attempt, message):
    with pytest.raises(nbkit.NbkitError, match=message):
        attempt()


@pytest.mark.parametrize(
    ("last", "loss"), [("Softmax", losses.cross_entropy), ("Sigmoid", losses.binary_cross_entropy)]
)
def test_probabilities_are_not_taken_for_logits(last, loss):
    model = parsed(f"m (float[n, 4] x) => (float[n, 4] p) {{ h = Neg(x) p = {last}(h) }}")
    with pytest.raises(nbkit.NbkitError, match=rf"'p' comes from a {last} .*with_outputs\('h'\)"):
        loss()(model)
    assert loss()(model.with_outputs("h")).outputs[-1].name == "loss"


@pytest.mark.parametrize(("last", "axis"), [("Conv(x, w)", None), ("Mul(x, one)", 1), ("Mul(x, one)", -3)])
def test_the_classes_of_a_segmentation_lie_along_the_channels(session, rng, last, axis):
    text = f"m (float[n, 3, h, k] x) => (float[n, 3, h, k] logits) {{ c = {last} logits = Identity(c) }}"
    model = parsed(text, w=np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1), one=np.float32(1))
    x, labels = rng.standard_normal((2, 3, 3, 5), np.float32), rng.integers(3, size=(2, 3, 5))
    loss, slope = loss_and_slope(session, losses.cross_entropy(axis=axis, label_smoothing=0.3)(model), x, labels)
    logs = x - np.log(np.exp(x).sum(1, keepdims=True))
    wanted = np.moveaxis(np.eye(3)[labels], -1, 1) * 0.7 + 0.1
    np.testing.assert_allclose(loss, -(wanted * logs).sum() / labels.size, rtol=1e-5)
    np.testing.assert_allclose(slope, (np.exp(logs) - wanted) / labels.size, atol=1e-6)


def test_an_axis_that_the_output_lacks_is_refused():
    with pytest.raises(nbkit.NbkitError, match="along axis 2"):
        losses.cross_entropy(axis=2)(passthrough())


def test_a_sigmoid_is_seen_behind_a_squeeze():
    model = parsed("m (float[n, 1] x) => (float[n] y) { h = Neg(x) s = Sigmoid(h) y = Squeeze(s) }")
    with pytest.raises(nbkit.NbkitError, match=r"with_outputs\('h'\)"):
        losses.binary_cross_entropy()(model)
