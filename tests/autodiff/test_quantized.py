import numpy as np
import pytest

import nbkit
from nbkit.errors import NoGradientError
from tests.models import parsed


def test_a_gradient_is_refused_through_quantization_but_not_after_it(session):
    model = parsed(
        """g (float[2] x) => (float loss) <float scale = {0.5}> {
            h = Mul(x, before) [rounds] q = QuantizeLinear(h, scale) d = DequantizeLinear(q, scale)
            y = Mul(d, after) loss = ReduceSum <keepdims = 0> (y)
        }""",
        before=np.ones(2, np.float32),
        after=np.ones(2, np.float32),
    )
    with pytest.raises(NoGradientError, match=r"QuantizeLinear .*'rounds'"):
        nbkit.grad(model, wrt=["before", "after"])
    assert session.run(nbkit.grad(model, wrt="after"), {"x": [1.1, 2.4]})["after.grad"].tolist() == [1, 2.5]
