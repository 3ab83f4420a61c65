"""The rules under test, and a short seeded run that any of them can make."""

import numpy as np

from nbkit import optim

ELEMENTWISE = [
    optim.SGD(),
    optim.SGD(momentum=0.9, dampening=0.2, weight_decay=0.1),
    optim.SGD(momentum=0.9, nesterov=True),
    optim.Adagrad(),
    optim.Adagrad(lr_decay=0.1, initial_accumulator_value=0.5, weight_decay=0.1),
    optim.RMSprop(),
    optim.RMSprop(momentum=0.5, centered=True, weight_decay=0.1),
    optim.Adam(),
    optim.Adam(betas=(0.8, 0.9), amsgrad=True, weight_decay=0.1),
    optim.AdamW(),
    optim.Adan(),
    optim.Adan(weight_decay=0.1),
]
RULES = [*ELEMENTWISE, optim.Muon()]


def rule_name(rule):
    return type(rule).__name__


def one_group(rule, names="w", **options):
    return optim.GroupOptimizer([optim.Group(names, rule)], **options)


def problem(shape=(6, 4), steps=50, dtype=np.float32):
    """A start, and a gradient for each step."""
    start, *grads = np.random.default_rng(0).standard_normal((steps + 1, *shape)).astype(dtype)
    return start, grads


def run(rule, start, grads, lr=0.01, **options):
    opt, params = one_group(rule, **options), {"w": start.copy()}
    for grad in grads:
        opt.step(lr, params, {"w": grad})
    return params["w"]
