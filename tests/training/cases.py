"""A small classifier, its data, and its gradient worked out by hand."""

import numpy as np

import nbkit
from nbkit import losses, optim
from tests.models import parsed

X = np.sin(np.arange(60, dtype=np.float32).reshape(20, 3) ** 2).round(2)
ARRAYS = {"x": X, "labels": X.argmax(1)}


def classifier(scale=1.0):
    text = "m (float[n, 3] x) => (float[n, 3] logits) { h = MatMul(x, first) p = MatMul(h, w) logits = Add(p, b) }"
    w = np.arange(9, dtype=np.float32).reshape(3, 3) / 10
    return parsed(text, first=np.eye(3, dtype=np.float32) * np.float32(scale), w=w, b=np.zeros(3, np.float32))


def trainer_for(session, model=None, rule=None):
    groups = [
        optim.Group(["w"], rule or optim.Muon(), lr_scale=2, name="matrix"),
        optim.Group(["b"], rule or optim.AdamW(), name="bias"),
    ]
    opt = optim.GroupOptimizer(groups)
    return nbkit.Trainer(model or classifier(), opt, loss=losses.cross_entropy(), session=session)


def by_hand(weights, batch):
    """The loss, and the gradients of w and b."""
    x = batch["x"] @ weights["first"]
    shares = np.exp(x @ weights["w"] + weights["b"])
    shares /= shares.sum(1, keepdims=True)
    wanted = np.eye(3)[batch["labels"]]
    slope = (shares - wanted) / len(x)
    return -np.log(shares[wanted == 1]).mean(), x.T @ slope, slope.sum(0)


def rows(start, stop):
    return {name: array[start:stop].copy() for name, array in ARRAYS.items()}


def assert_same(a, b):
    assert a.history == b.history
    np.testing.assert_equal(dict(a.model.weights), dict(b.model.weights))
    np.testing.assert_equal(a.optimizer.state_dict(), b.optimizer.state_dict())
