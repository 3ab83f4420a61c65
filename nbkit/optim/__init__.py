"""Optimizers by parameter group. They work on plain dicts of NumPy or CuPy arrays, with gradients from anywhere."""

from nbkit.optim._clipping import ClipByGlobalNorm, ClipByTensorNorm, ClipByValue
from nbkit.optim._groups import Group, GroupStep
from nbkit.optim._muon import Muon
from nbkit.optim._optimizer import GroupOptimizer
from nbkit.optim._rules import SGD, Adagrad, Adam, AdamW, Adan, RMSprop, Rule
from nbkit.optim._schedules import Cosine, Linear, StepDecay, Warmup

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adan",
    "ClipByGlobalNorm",
    "ClipByTensorNorm",
    "ClipByValue",
    "Cosine",
    "Group",
    "GroupOptimizer",
    "GroupStep",
    "Linear",
    "Muon",
    "RMSprop",
    "Rule",
    "StepDecay",
    "Warmup",
]
