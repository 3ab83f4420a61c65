"""Graphs whose heavy layers and tensors are known by construction."""

import numpy as np
from onnx import TensorProto, helper

import nbkit
from tests.models import proto


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[0]))


def named(model, *names):
    """The model, with these names on the nodes of its main graph."""
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return nbkit.load_model(model)


def stack(heavy=1, names=None):
    """Three blocks of Linear, Relu, Linear on 32 features. The inside of block `heavy` is 64 times as wide."""
    lines, weights, scoped = [], {}, []
    for block in range(3):
        width = 2048 if block == heavy else 32
        weights |= {f"u{block}": normal(32, width), f"b{block}": normal(width), f"d{block}": normal(width, 32)}
        lines += [
            f"m{block} = MatMul(x{block}, u{block})",
            f"a{block} = Add(m{block}, b{block})",
            f"r{block} = Relu(a{block})",
            f"x{block + 1} = MatMul(r{block}, d{block})",
        ]
        scoped += [f"/net/block.{block}/{tail}" for tail in ("up/MatMul", "up/Add", "act/Relu", "down/MatMul")]
    text = f"stack (float[n, 32] x0) => (float[n, 32] x3) {{ {' '.join(lines)} }}"
    return named(proto(text, **weights), *(names or scoped))


def rows(count):
    return {"x0": normal(count, 32, seed=1)}


def loop(trips, side=96):
    """A Loop that multiplies by one matrix `trips` times."""
    square = f"float[{side}, {side}]"
    return nbkit.load_model(
        proto(
            f"""looping ({square} x) => ({square} y) {{
                [repeat] y = Loop <body = body (int64 i, bool go, {square} h) => (bool on, {square} out) {{
                    on = Identity(go)
                    [step] out = MatMul(h, w)
                }}> (trips, , x)
            }}""",
            w=np.eye(side, dtype=np.float32),
            trips=np.int64(trips),
        )
    )


def chain(length, size=4):
    """`length` nodes in a row that ORT cannot fuse, a hundred to a module."""
    nodes = [
        helper.make_node(("Sin", "Cos")[i % 2], [f"t{i}"], [f"t{i + 1}"], f"/part.{i // 100}/step_{i}")
        for i in range(length)
    ]
    first, last = (helper.make_tensor_value_info(f"t{i}", TensorProto.FLOAT, [size]) for i in (0, length))
    graph = helper.make_graph(nodes, "chain", [first], [last])
    return nbkit.load_model(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]))
