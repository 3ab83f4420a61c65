import dataclasses

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from nbkit import NbkitError, optim
from tests.optim.cases import ELEMENTWISE, RULES, one_group, problem, rule_name, run


def torch_run(build, start, grads):
    import torch

    param = torch.nn.Parameter(torch.tensor(start))
    opt = build([param])
    for grad in grads:
        param.grad = torch.tensor(grad)
        opt.step()
    return param.detach().numpy()


@pytest.mark.torch
@pytest.mark.parametrize("rule", [rule for rule in ELEMENTWISE if not isinstance(rule, optim.Adan)], ids=rule_name)
def test_rule_follows_pytorch_for_50_steps(rule):
    import torch

    # Only what differs from our defaults is passed on, so the defaults are compared too.
    defaults = dataclasses.asdict(type(rule)())
    options = {key: value for key, value in dataclasses.asdict(rule).items() if value != defaults[key]}
    peer = getattr(torch.optim, rule_name(rule))
    start, grads = problem()
    expected = torch_run(lambda params: peer(params, lr=0.01, **options), start, grads)
    assert_allclose(run(rule, start, grads), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.torch
@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_follows_pytorch_once_that_stops_rounding_to_bfloat16(shape, options, monkeypatch):
    import torch

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    start, grads = problem(shape)
    expected = torch_run(lambda params: torch.optim.Muon(params, lr=0.01, **options), start, grads)
    assert_allclose(run(optim.Muon(layout="out_in", **options), start, grads), expected, atol=1e-5)


def test_adamw_follows_its_equations():
    start, grads = problem(dtype=np.float64)
    p, m, v = start, 0, 0
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        p = p - 0.01 * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + 0.01 * p)
    assert_allclose(run(optim.AdamW(), start, grads), p, rtol=1e-10)


def test_adan_follows_the_paper():
    # In the paper each beta is the share that is replaced.
    b1, b2, b3 = 0.02, 0.08, 0.01
    start, grads = problem(dtype=np.float64)
    p, m, v, n = start, 0, 0, 0
    for t, (g, before) in enumerate(zip(grads, [grads[0], *grads], strict=False), 1):
        m = (1 - b1) * m + b1 * g
        v = (1 - b2) * v + b2 * (g - before)
        n = (1 - b3) * n + b3 * (g + (1 - b2) * (g - before)) ** 2
        rate = 0.01 / (np.sqrt(n / (1 - (1 - b3) ** t)) + 1e-8)
        p = (p - rate * (m / (1 - (1 - b1) ** t) + (1 - b2) * v / (1 - (1 - b2) ** t))) / (1 + 0.01 * 0.1)
    assert_allclose(run(optim.Adan(weight_decay=0.1), start, grads), p, rtol=1e-10)


@pytest.mark.parametrize(
    ("shape", "layout", "ratio"),
    [((4, 16), "in_out", 4), ((4, 16), "out_in", 1), ((16, 4), "out_in", 4), ((24, 2, 2, 2), "in_out", 3)],
)
def test_muon_applies_its_polynomial_to_the_singular_values(shape, layout, ratio):
    start, grads = problem(shape, dtype=np.float64)
    p, b = start, 0
    for g in grads:
        b = 0.95 * b + g
        u, s, vt = np.linalg.svd((g + 0.95 * b).reshape(shape[0], -1), full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        p = p * (1 - 0.01 * 0.1) - 0.01 * ratio**0.5 * (u * s @ vt).reshape(shape)
    assert_allclose(run(optim.Muon(layout=layout), start, grads), p, atol=1e-10)


def test_muon_refuses_a_vector_by_name():
    with pytest.raises(ValueError, match=r"'w'.*\[3\].*AdamW"):
        run(optim.Muon(), *problem((3,)))


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_zero_gradient_gives_no_nan(rule):
    assert np.isfinite(run(rule, np.ones((3, 2), np.float32), np.zeros((3, 3, 2), np.float32))).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rule", [optim.AdamW(), optim.Muon()], ids=rule_name)
def test_16_bit_parameter_is_the_rounded_float32_run(rule, dtype):
    start, grads = problem(dtype=dtype)
    precise = run(rule, start.astype(np.float32), [grad.astype(np.float32) for grad in grads], lr=1e-3)
    assert_array_equal(run(rule, start, grads, lr=1e-3), precise.astype(dtype), strict=True)


def test_float16_parameter_keeps_float32_state():
    opt = one_group(optim.Adam())
    opt.step(0.1, {"w": np.ones(2, np.float16)}, {"w": np.full(2, 1e-4, np.float16)})
    assert opt.state_dict()["w/square"].dtype == np.float32
    assert_allclose(opt.state_dict()["w/square"], 1e-11, rtol=1e-2)


@given(st.sampled_from([(), (1,), (140_000,), (3, 50_001), (2, 300, 301)]), st.booleans(), st.booleans())
def test_any_shape_and_memory_order_is_updated_in_place(shape, param_transposed, grad_transposed):
    start, (grad,) = problem(shape, steps=1)
    param = np.array(start, order="F" if param_transposed else "C")
    one_group(optim.SGD(momentum=0.5)).step(0.5, {"w": param}, {"w": np.array(grad, order="CF"[grad_transposed])})
    assert_array_equal(param, start - 0.5 * grad)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_users_rule_may_rebind_its_state(in_blocks):
    class Signum(optim.Rule):
        elementwise = in_blocks

        def init(self, param):
            return {"sum": np.zeros_like(param)}

        def update(self, param, grad, state, lr, step):
            state["sum"] = state["sum"] + grad
            param -= lr * np.sign(state["sum"])

    assert run(Signum(), np.zeros(2), [np.array([3.0, 1.0]), np.array([-1.0, -2.0])], lr=1).tolist() == [-2, 0]


def test_users_rule_that_returns_its_result_is_refused():
    class Pure(optim.Rule):
        def update(self, param, grad, state, lr, step):
            return param - lr * grad

    with pytest.raises(TypeError, match=r"Pure\.update must change the parameter in place"):
        run(Pure(), *problem())


def test_users_rule_cannot_write_to_the_gradient():
    class Careless(optim.Rule):
        def update(self, param, grad, state, lr, step):
            grad *= lr

    with pytest.raises(ValueError, match="read-only"):
        run(Careless(), *problem())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.SGD(nesterov=True), "needs momentum"),
        (lambda: optim.SGD(momentum=1.5), "momentum must be at least 0 and below 1, but is 1.5"),
        (lambda: optim.Adam(betas=(0.9, 1)), "betas must be at least 0 and below 1"),
        (lambda: optim.Adan(betas=(0.9, 0.99)), "betas must be 3 numbers"),
        (lambda: optim.AdamW(weight_decay=float("nan")), "weight_decay"),
        (lambda: optim.RMSprop(eps="1e-8"), "eps must be a number"),
        (lambda: optim.Muon(layout="io"), "'in_out' or 'out_in'"),
        (lambda: optim.ClipByGlobalNorm(0), "max_norm must be above 0"),
        (lambda: optim.Cosine(0.1, 0), "steps must be at least 1"),
    ],
)
def test_bad_setting_is_refused(build, message):
    with pytest.raises(NbkitError, match=message):
        build()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.Linear(1.0, 4, final=0.2), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (optim.Cosine(2.0, 3), [2, 1.5, 0.5, 0, 0, 0]),
        (optim.StepDecay(1.0, 2, factor=0.5), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (optim.Warmup(1.0, 4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (optim.Warmup(optim.Linear(1.0, 2), 2), [0.5, 1, 1, 0.5, 0, 0]),
        (optim.Warmup(1.0, 0), [1] * 6),
    ],
)
def test_schedule_gives_its_rates(schedule, rates):
    assert [schedule(step) for step in range(6)] == pytest.approx(rates)
