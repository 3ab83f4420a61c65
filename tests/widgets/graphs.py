"""Models with modules, of any size."""

import numpy as np

import nbkit
from tests.models import proto


def blocks(count, width=8):
    """`count` modules of a MatMul, a Softmax and a residual Add."""
    lines = (
        f"m{at} = MatMul(t{at}, w{at}) s{at} = Softmax<axis=-1>(m{at}) t{at + 1} = Add(s{at}, t{at})"
        for at in range(count)
    )
    weights = {f"w{at}": np.eye(width, dtype=np.float32) for at in range(count)}
    model = proto(f"net (float[n, {width}] t0) => (float[n, {width}] t{count}) {{ {' '.join(lines)} }}", **weights)
    for at, node in enumerate(model.graph.node):
        node.name = f"/blocks.{at // 3}/{node.op_type}"
    return nbkit.load_model(model)
