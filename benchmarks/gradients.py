"""Forward and backward through all weights, beside eager PyTorch. An argument picks `minilm` or `resnet50`."""

import sys

import numpy as np
import torch

import nbkit
from benchmarks.timing import print_header, print_ratio, race
from tests.real_models import EXPORTERS, exported, sample_inputs, torch_module

CASES = {"minilm": ("MiniLM, 16 × 64 tokens", 16, 1.05), "resnet50": ("ResNet-50, 4 images", 4, 1.6)}


def with_loss(model):
    """The mean square of the model's output."""
    name = model.outputs[0].name
    return model.extend(lambda op, outputs: {"loss": op.ReduceMean(op.Mul(outputs[name], outputs[name]), keepdims=0)})


def nbkit_step(session, path, inputs):
    model = nbkit.load_model(path)
    gradient = nbkit.grad(with_loss(model), weights_as_inputs=True)
    feeds = {**inputs, **{name: np.array(model.weights[name]) for name in model.select()}}
    return lambda: session.run(gradient, feeds)


def torch_step(name, inputs):
    module, tensors = torch_module(name), [torch.from_numpy(array) for array in inputs.values()]

    def step():
        module.zero_grad()
        module(*tensors).square().mean().backward()

    return step


def main(names):
    print_header("onnxruntime", "torch")
    for name in names:
        label, batch, target = CASES[name]
        inputs = sample_inputs(name, batch, 64)
        with nbkit.Session(backend="cpu") as session:
            contenders = {exporter: nbkit_step(session, exported(name, exporter), inputs) for exporter in EXPORTERS}
            seconds = race({**contenders, "torch": torch_step(name, inputs)}, rounds=7)
        for exporter in EXPORTERS:
            print_ratio(f"{label}, {exporter} export", seconds[exporter], seconds["torch"], target)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
