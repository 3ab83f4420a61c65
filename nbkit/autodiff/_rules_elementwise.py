"""Rules for arithmetic and activations. Here x is the input, y the output, and g the gradient of y."""

import math
from collections.abc import Callable
from functools import reduce

import onnx_ir as ir

from nbkit.autodiff._backward import Backward, Gradients, Tensor, inputs
from nbkit.autodiff._known import attributes
from nbkit.autodiff._registry import rule

Derivative = Callable[..., Tensor]

# Each takes the node's attributes by keyword.
_UNARY: dict[str, Derivative] = {
    "Identity": lambda op, g, x, y: g,
    "Neg": lambda op, g, x, y: op.Neg(g),
    "Abs": lambda op, g, x, y: op.Mul(g, op.Sign(x)),
    "Sqrt": lambda op, g, x, y: op.Div(g, op.Add(y, y)),
    "Reciprocal": lambda op, g, x, y: op.Neg(op.Mul(op.Mul(g, y), y)),
    "Exp": lambda op, g, x, y: op.Mul(g, y),
    "Log": lambda op, g, x, y: op.Div(g, x),
    "Sin": lambda op, g, x, y: op.Mul(g, op.Cos(x)),
    "Cos": lambda op, g, x, y: op.Neg(op.Mul(g, op.Sin(x))),
    "Tan": lambda op, g, x, y: op.Mul(g, op.Add(op.Mul(y, y), 1.0)),
    "Sinh": lambda op, g, x, y: op.Mul(g, op.Cosh(x)),
    "Cosh": lambda op, g, x, y: op.Mul(g, op.Sinh(x)),
    "Erf": lambda op, g, x, y: op.Mul(g, _erf_slope(op, x)),
    "Tanh": lambda op, g, x, y: op.Mul(g, op.Sub(1.0, op.Mul(y, y))),
    "Sigmoid": lambda op, g, x, y: op.Mul(g, op.Mul(y, op.Sub(1.0, y))),
    "Softplus": lambda op, g, x, y: op.Mul(g, op.Sigmoid(x)),
    "Relu": lambda op, g, x, y: op.Mul(g, _is_positive(op, y)),
    "LeakyRelu": lambda op, g, x, y, alpha=0.01: op.Where(op.Greater(x, 0.0), g, op.Mul(g, alpha)),
    "Elu": lambda op, g, x, y, alpha=1.0: op.Where(op.Greater(x, 0.0), g, op.Mul(g, op.Add(y, alpha))),
    "HardSigmoid": lambda op, g, x, y, alpha=0.2, beta=0.5: op._masked(op.Mul(g, alpha), _between(op, 0.0, y, 1.0)),
    "HardSwish": lambda op, g, x, y: op.Mul(g, _hard_swish_slope(op, x)),
    "Gelu": lambda op, g, x, y, approximate="none": op.Mul(g, _GELU_SLOPES[approximate](op, x)),
}

# The gradients of a and of b, each still in the shape of y.
_BINARY: dict[str, tuple[Derivative, Derivative]] = {
    "Add": (lambda op, g, a, b, y: g, lambda op, g, a, b, y: g),
    "Sub": (lambda op, g, a, b, y: g, lambda op, g, a, b, y: op.Neg(g)),
    "Mul": (lambda op, g, a, b, y: op.Mul(g, b), lambda op, g, a, b, y: op.Mul(g, a)),
    "Div": (lambda op, g, a, b, y: op.Div(g, b), lambda op, g, a, b, y: op.Mul(op.Mul(g, y), op.Div(-1.0, b))),
    "Pow": (
        lambda op, g, a, b, y: op.Mul(g, _power_slope(op, a, b)),
        # Where a is 0, so is y, whatever the exponent.
        lambda op, g, a, b, y: op._cast_like(op.Mul(op.Mul(g, y), op.Log(op.Where(op.Equal(a, 0.0), 1.0, a))), b),
    ),
    "PRelu": (
        lambda op, g, a, b, y: op.Where(op.Greater(a, 0.0), g, op.Mul(g, b)),
        lambda op, g, a, b, y: op.Mul(g, op.Min(a, 0.0)),
    ),
}


@rule(*_UNARY)
def _unary(op: Backward, node: ir.Node, g: Tensor) -> Gradients:
    return _UNARY[node.op_type](op, g, node.inputs[0], node.outputs[0], **attributes(node))


@rule(*_BINARY)
def _binary(op: Backward, node: ir.Node, g: Tensor) -> Gradients:
    a, b = node.inputs
    if node.op_type == "Mul" and a is b:
        half = op.Mul(g, a)
        return half, half
    return [
        op.sum_to(derivative(op, g, a, b, node.outputs[0]), x) if op.needs(x) else None
        for x, derivative in zip((a, b), _BINARY[node.op_type], strict=True)
    ]


@rule("Sum", "Mean")
def _sum(op: Backward, node: ir.Node, g: Tensor) -> Gradients:
    share = op.Div(g, float(len(node.inputs))) if node.op_type == "Mean" else g
    return [op.sum_to(share, x) for x in node.inputs]


@rule("Min", "Max")
def _extreme(op: Backward, node: ir.Node, g: Tensor) -> Gradients:
    """Inputs that tie share the gradient, as in PyTorch."""
    hits = [op._cast_like(op.Equal(x, node.outputs[0]), g) for x in node.inputs]
    share = op.Div(g, reduce(op.Add, hits))
    return [op.sum_to(op.Mul(share, hit), x) for x, hit in zip(node.inputs, hits, strict=True)]


@rule("Clip")
def _clip(op: Backward, node: ir.Node, g: Tensor) -> Gradients:
    x, low, high = inputs(node, 3)
    y = node.outputs[0]
    inside = op.Equal(x, y)
    at_high = high and op.Greater(op.Max(x, low) if low else x, high)
    at_low = op.Not(op.Or(inside, at_high) if high else inside)
    return [
        bound and op.sum_to(op._masked(g, at), bound) for bound, at in ((x, inside), (low, at_low), (high, at_high))
    ]


@rule("Where")
def _where(op: Backward, node: ir.Node, g: Tensor) -> Gradients:
    test, a, b = node.inputs
    # A product with the mask would let a NaN through from the branch that was not taken.
    return None, op.sum_to(op.Where(test, g, 0.0), a), op.sum_to(op.Where(test, 0.0, g), b)


@rule("Cast", "CastLike")
def _cast(op: Backward, node: ir.Node, g: Tensor) -> Gradients:
    return op._cast_like(g, node.inputs[0])


@rule("Dropout")
def _dropout(op: Backward, node: ir.Node, g: Tensor) -> Gradients:
    _, ratio, training = inputs(node, 3)
    if training is None or op.constant(training) == 0:
        return g
    dropped = op.Mul(op._cast_like(training, g), op._cast_like(ratio, g) if ratio else 0.5)
    return op._masked(op.Div(g, op.Sub(1.0, dropped)), op._extra_output(node, 1, ir.DataType.BOOL))


def _power_slope(op: Backward, base: Tensor, exponent: Tensor) -> Tensor:
    known = op.constant(exponent)
    if known is not None and known.size == 1 and known.item() in (2, 3):
        return op.Mul(base if known.item() == 2 else op.Mul(base, base), float(known.item()))
    exponent = op._cast_like(exponent, base)
    # An exponent of 0 stays 0, or a base of 0 would give 0 · ∞.
    return op.Mul(exponent, op.Pow(base, op.Sub(exponent, op.Abs(op.Sign(exponent)))))


def _is_positive(op: Backward, y: Tensor) -> Tensor:
    """1 or 0, for a tensor that is never negative."""
    return op.Sign(y)


def _between(op: Backward, low: float, x: Tensor, high: float) -> Tensor:
    return op.And(op.Greater(x, low), op.Less(x, high))


def _hard_swish_slope(op: Backward, x: Tensor) -> Tensor:
    return op.Add(op.HardSigmoid(x, alpha=1 / 6), op._masked(op.Div(x, 6.0), _between(op, -3.0, x, 3.0)))


def _erf_slope(op: Backward, x: Tensor) -> Tensor:
    """2 / √π · exp(−x²). The factor goes into the exponent, which saves a pass."""
    return op.Exp(op.Sub(math.log(2 / math.sqrt(math.pi)), op.Mul(x, x)))


def _gelu_slope(op: Backward, x: Tensor) -> Tensor:
    u = op.Mul(x, math.sqrt(0.5))
    return op.Add(op.Mul(op.Add(op.Erf(u), op.Mul(u, _erf_slope(op, u))), 0.5), 0.5)


def _tanh_gelu_slope(op: Backward, x: Tensor) -> Tensor:
    """With s = sigmoid(ax + bx³), y is x · s."""
    a = 2 * math.sqrt(2 / math.pi)
    # Past ±10 the slope is 0 or 1, and x³ would soon overflow float16.
    x = op.Clip(x, -10.0, 10.0)
    bx2 = op.Mul(op.Mul(x, x), 0.044715 * a)
    s = op.Sigmoid(op.Mul(x, op.Add(bx2, a)))
    return op.Add(s, op.Mul(op.Mul(s, op.Sub(1.0, s)), op.Mul(x, op.Add(op.Mul(bx2, 3.0), a))))


_GELU_SLOPES = {"none": _gelu_slope, "tanh": _tanh_gelu_slope}
