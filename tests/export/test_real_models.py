import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import nbkit
from nbkit import export
from tests.export.cases import distance, plain_run, previewed
from tests.export.sentences import encoded, pooled_cosine
from tests.real_models import MINILM


def sentences(model, start, count):
    return encoded(model, "Xenova/all-MiniLM-L6-v2", start, count)


@pytest.mark.hub
@pytest.mark.parametrize("calibrated", [False, True])
def test_minilm_in_int8_keeps_its_embeddings_at_a_fraction_of_the_size(calibrated, tmp_path):
    model = nbkit.load_model(MINILM)
    calibration, unseen = sentences(model, 0, 16) if calibrated else None, sentences(model, 100, 32)
    config, path = export.OnnxConfig(precision="int8"), tmp_path / "m.onnx"
    saved = export.save(model, path, config, sentences(model, 50, 2), calibration=calibration)
    assert path.stat().st_size <= 0.30 * saved.source_size_bytes
    assert pooled_cosine(plain_run(model, unseen), plain_run(path, unseen), unseen["attention_mask"]) >= 0.99


@pytest.mark.hub
def test_a_budget_on_minilm_holds_on_unseen_sentences():
    model = nbkit.load_model(MINILM)
    preview = previewed(model, calibration=sentences(model, 0, 32), precision="int8", max_error=0.05)
    unseen = sentences(model, 100, 32)
    assert preview.ok
    assert distance(plain_run(model, unseen), plain_run(preview.model, unseen)) <= 1.2 * 0.05
    assert preview.size_bytes < 0.6 * preview.source_size_bytes


@pytest.mark.hub
def test_minilm_in_int4_with_fp16_loads_and_keeps_its_embeddings():
    model = nbkit.load_model(MINILM)
    unseen = sentences(model, 100, 8)
    preview = previewed(model, unseen, precision="int4+fp16")
    assert preview.ok
    assert pooled_cosine(plain_run(model, unseen), plain_run(preview.model, unseen), unseen["attention_mask"]) >= 0.95


@pytest.mark.slow
def test_a_model_over_2_gb_is_exported(tmp_path):
    rows, width = 2**19 + 64, 1024
    last = np.arange(width, dtype=np.float32)
    with open(tmp_path / "table.data", "wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    table = TensorProto(
        name="table", data_type=TensorProto.FLOAT, dims=[rows, width], data_location=TensorProto.EXTERNAL
    )
    table.external_data.add(key="location", value="table.data")
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["n"])
    found = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", width])
    graph = helper.make_graph([helper.make_node("Gather", ["table", "ids"], ["y"])], "big", [ids], [found], [table])
    source = tmp_path / "big.onnx"
    source.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())
    inputs = {"ids": np.int64([rows - 1])}
    saved = export.save(source, tmp_path / "out.onnx", export.OnnxConfig(), inputs)
    try:
        onnx.checker.check_model(saved.files[0])
        assert saved.files[1].stat().st_size > 2**31
        assert np.array_equal(plain_run(saved.files[0], inputs)[0], last)
    finally:
        saved.files[1].unlink()
