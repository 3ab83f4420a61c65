"""Small models from ONNX's text form, and a finite-difference check of all their float inputs."""

import numpy as np
import onnx

from tests.autodiff.differences import check_gradient


def parse(inputs, body, *, opset=20, outputs="float[] y", weights=None, functions=""):
    """`weights` are arrays by name. An output of type `float[]` has any shape."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    proto = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }} {functions}")
    for name, array in (weights or {}).items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def random_inputs(proto, **sizes):
    rng = np.random.default_rng(0)
    return {
        value.name: np.asarray(
            rng.standard_normal([sizes.get(dim.dim_param, dim.dim_value) for dim in value.type.tensor_type.shape.dim]),
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
        )
        for value in proto.graph.input
    }


def check(inputs, body, *, sizes=None, **options):
    proto = parse(inputs, body, **options)
    arrays = random_inputs(proto, **(sizes or {}))
    check_gradient(proto, arrays, "y", list(arrays))
