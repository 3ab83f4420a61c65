import re
import subprocess
import sys

import pytest

import nbkit
from tests.analysis.graphs import named, normal, rows, stack
from tests.models import proto
from tests.real_models import EXPORTERS, PIPER, ROOT, downloaded, exported, sample_inputs

# The layers of each model, and the multiply-adds of one sample from its architecture, at 16 tokens.
EXPECTED = {
    "minilm": (r"model\.encoder\.layer\.\d", 6, 6 * 16 * (4 * 384**2 + 2 * 384 * 1536 + 2 * 16 * 384)),
    "resnet50": (r"model\.resnet\.encoder\.stages\.\d\.layers\.\d", 16, 4.1e9),
    "distilgpt2": (r"model\.transformer\.h\.\d", 6, 16 * (6 * (12 * 768**2 + 2 * 16 * 768) + 768 * 50257)),
}
PEAK_MEMORY = """
import re, sys, nbkit
model = nbkit.load_model(sys.argv[1])
traced = nbkit.trace(model, model.example_inputs(dims={"batch_size": 8}), session=nbkit.Session(backend="cpu"))
print(len(traced.tensors), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.hub
@pytest.mark.torch
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", EXPECTED)
def test_kernel_time_and_flops_reach_the_layers_of_real_models(name, exporter, session):
    pattern, count, multiply_adds = EXPECTED[name]
    profile = nbkit.profile(exported(name, exporter), sample_inputs(name, 1, 16), runs=3, session=session)
    assert profile.attributed >= 0.99
    assert all(kernel.kind != "unattributed" for kernel in profile.kernels)
    assert profile.flops_coverage == 1
    assert profile.flops / 2 == pytest.approx(multiply_adds, rel=0.02)
    assert sum(kernel.flops for kernel in profile.kernels) == pytest.approx(profile.flops, rel=0.06)
    assert sum(bool(re.fullmatch(pattern, row.name)) for row in profile.by("module")) == count
    for kernel in profile.kernels:
        if kernel.op_type == "Conv":
            assert kernel.module.endswith("convolution")
            assert len(kernel.source_nodes) <= 3


@pytest.mark.hub
@pytest.mark.torch
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_tracing_resnet50_at_batch_8_stays_under_a_gigabyte():
    command = [sys.executable, "-c", PEAK_MEMORY, exported("resnet50", "dynamo")]
    tensors, kibibytes = map(int, subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout.split())
    assert tensors > 120
    assert kibibytes * 1024 < 1e9


@pytest.mark.hub
def test_a_voice_of_thousands_of_nodes_is_profiled_traced_and_compared(session):
    voice = nbkit.load_model(downloaded(PIPER))
    profile, traced = nbkit.profile(voice, runs=2, session=session), nbkit.trace(voice, session=session)
    assert profile.attributed >= 0.99
    assert {"enc_p", "dp", "flow", "dec"} <= {row.name for row in profile.by("module", depth=1)}
    assert traced.first_nonfinite is None
    assert len(traced.tensors) > 3000
    louder = voice.with_weights({"dec.conv_post.weight": voice.weights["dec.conv_post.weight"] * 2}, strict=False)
    compared = nbkit.compare(voice, louder, session=session)
    assert compared.first_divergence == "/dec/conv_post/Conv_output_0"
    assert all(len(result._repr_html_()) < 500_000 for result in (profile, traced, compared))


@pytest.mark.hub
@pytest.mark.torch
def test_the_two_exporters_agree_on_minilm(session):
    a, b = (exported("minilm", exporter) for exporter in EXPORTERS)
    compared = nbkit.compare(a, b, sample_inputs("minilm"), session=session)
    assert compared.first_divergence is None
    assert compared.outputs["last_hidden_state"].top1 == 1


@pytest.mark.parametrize(
    "backend", [pytest.param("webgpu", marks=pytest.mark.webgpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_an_accelerator_is_analysed_and_its_kernel_times_are_explained(backend):
    text = "g (float[1, 8, 8, 8] x) => (float[1, 8, 4, 4] y) { a = Conv(x, w) b = Relu(a) y = Conv(b, w) }"
    convolutions = named(proto(text, w=normal(8, 8, 3, 3)), "conv1", "relu", "conv2")
    with nbkit.Session(backend=backend) as session:
        profile = nbkit.profile(convolutions, runs=2, session=session)
        traced = nbkit.trace(stack(), rows(4), session=session)
        swept = nbkit.sweep(stack(), batch_sizes=2, threads=1, runs=1, session=session)
    firsts = {kernel.source_nodes[0] for kernel in profile.kernels if kernel.op_type.endswith("Conv")}
    assert firsts == {"conv1", "conv2"}
    assert all(kernel.kind != "unattributed" for kernel in profile.kernels)
    assert any(kernel.provider != "CPUExecutionProvider" for kernel in profile.kernels)
    assert "how long the host took to queue it" in profile.notes[0]
    assert traced.tensors["x3"].max == pytest.approx(nbkit.trace(stack(), rows(4)).tensors["x3"].max, rel=1e-3)
    assert [setting.backend for setting in swept.settings] == [backend, "cpu"]
