"""Small models, written with ONNX's own tools."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import nbkit

HOSTILE = "<img src=x onerror=alert(1)> $x$ \"q\" 'r'"


def proto(text, opset=18, domains="", **weights):
    """A `ModelProto` from a graph in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def parsed(text, opset=18, domains="", **weights):
    return nbkit.load_model(proto(text, opset, domains, **weights))


def linear_proto(seed=0, size=32):
    """y = x @ w + b, where w is large enough to be read on demand."""
    rng = np.random.default_rng(seed)
    return proto(
        f"linear (float[n, {size}] x) => (float[n, {size}] y) {{ h = MatMul(x, w) y = Add(h, b) }}",
        w=rng.standard_normal((size, size), np.float32),
        b=rng.standard_normal(size, np.float32),
    )


def linear(seed=0, size=32):
    return nbkit.load_model(linear_proto(seed, size))


def hostile():
    """`linear`, with markup in every name."""
    model = linear_proto()
    graph = model.graph
    graph.name = graph.doc_string = model.producer_name = HOSTILE
    model.metadata_props.add(key=HOSTILE, value=HOSTILE)
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name += HOSTILE
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = HOSTILE
    for node in graph.node:
        node.name = f"/{HOSTILE}/{node.op_type}"
        node.input[:] = [name + HOSTILE for name in node.input]
        node.output[:] = [name + HOSTILE for name in node.output]
    return nbkit.load_model(model)
