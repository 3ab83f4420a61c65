import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import zarr

import nbkit
from nbkit import errors
from tests.models import linear, parsed
from tests.weights.arrays import EXACT_FORMATS, FORMATS, assert_same


def mixed():
    """Weights of every sort: trainable, constant, packed, and strings, which a store cannot hold as a tensor."""
    return parsed(
        """g (float[n, 3] x) => (float[n, 3] y, string[2] labels, int4[3] packed, bfloat16[2] brain) {
            h = MatMul(x, w)  y = Mul(h, third)  labels = Identity(names)  packed = Identity(q)  brain = Identity(b)
        }""",
        opset=21,
        w=np.arange(9, dtype=np.float32).reshape(3, 3) / 7,
        names=np.array(["cat", "dog"], object),
        third=np.array(1 / 3, np.float32),
        q=np.array([-8, 0, 7], ml_dtypes.int4),
        b=np.array([1, 2], ml_dtypes.bfloat16),
    )


@pytest.mark.parametrize("format", EXACT_FORMATS)
def test_a_model_comes_back_the_same_from_one_path(tmp_path, format):
    path = mixed().save(tmp_path / "m.zarr", format=format)
    loaded = nbkit.load_model(path)
    assert list(tmp_path.iterdir()) == [path]
    assert (loaded.name, loaded.to_proto()) == ("m", mixed().to_proto())
    assert pickle.loads(pickle.dumps(loaded)).to_proto() == loaded.to_proto()
    onnx.checker.check_model(loaded.save(tmp_path / "m.onnx"))


def test_compact_rounds_only_the_trainable_weights(tmp_path):
    model = mixed()
    loaded = nbkit.load_model(model.save(tmp_path / "m.zarr", format="compact"))
    np.testing.assert_array_equal(loaded.weights["w"], model.weights["w"].astype(np.float16).astype(np.float32))
    assert loaded.weights["third"] == np.float32(1 / 3)
    assert nbkit.open_weights(tmp_path / "m.zarr").info("third").kept == "constant"


def test_a_model_store_loads_as_just_its_weights_and_opens_in_plain_zarr(tmp_path):
    path = linear().save(tmp_path / "m.zarr")
    assert_same(nbkit.load_weights(path), linear().weights)
    group = zarr.open_group(path, mode="r")
    np.testing.assert_array_equal(group["w"][...], linear().weights["w"])
    assert onnx.load_from_string(group["nbkit.graph"][...].tobytes()).graph.node == linear().to_proto().graph.node


def test_a_model_store_of_format_version_1_still_opens_and_runs(session):
    path = Path(__file__).parents[1] / "weights" / "stores" / "v1" / "model.zip"
    assert session.run_simple(path, np.array([[1, 2]], np.float32)).tolist() == [[7.5, 10.5]]


def test_a_store_is_found_by_its_contents_or_without_its_extension(tmp_path):
    linear().save(tmp_path / "m.zip")
    shutil.copy(tmp_path / "m.zip", tmp_path / "download")
    for name in ("m", "download"):
        assert nbkit.load_model(tmp_path / name).to_proto() == linear().to_proto()


def test_weights_alone_are_not_a_model(tmp_path):
    with pytest.raises(errors.ModelError, match=r"weights and no graph.*with_weights"):
        nbkit.load_model(nbkit.save_weights(tmp_path / "w.zarr", linear().weights))


def test_options_of_the_other_kind_of_file_are_refused(tmp_path):
    with pytest.raises(errors.ArgumentError, match="external_data is for ONNX files"):
        linear().save(tmp_path / "m.zarr", external_data=True)
    with pytest.raises(errors.ArgumentError, match="format must be one of"):
        linear().save(tmp_path / "m.zarr", format="small")


def test_a_damaged_graph_is_found_by_loading_and_by_verify(tmp_path):
    path = linear().save(tmp_path / "m.zarr")
    chunk = path / "nbkit.graph" / "c.0"
    chunk.write_bytes(chunk.read_bytes().replace(b"MatMul", b"MatMuL"))
    for read in (lambda: nbkit.load_model(path), nbkit.open_weights(path).verify):
        with pytest.raises(errors.WeightsError, match=r"nbkit\.graph.*checksum"):
            read()


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_never_takes_weights_from_a_store_that_replaced_its_own(tmp_path, format):
    model = nbkit.load_model(path := linear(seed=1).save(tmp_path / "m.zarr", format=format))
    bias = model.weights["b"].copy()
    other = linear(seed=2).save(tmp_path / "other.zarr", format=format)
    path.rename(tmp_path / "old.zarr")
    other.rename(path)
    np.testing.assert_array_equal(model.weights["b"], bias)
    with pytest.raises(errors.FileChangedError):
        model.weights["w"]


@pytest.mark.parametrize("format", FORMATS)
def test_open_models_stay_as_they_were_when_a_save_replaces_their_store(tmp_path, format):
    model = nbkit.load_model(path := linear().save(tmp_path / "m.zarr"))
    bystander = nbkit.load_model(path)
    model.save(path, format=format)
    assert_same(model.weights, linear().weights)
    assert_same(bystander.weights, linear().weights)


@pytest.mark.parametrize("format", EXACT_FORMATS)
def test_a_session_picks_up_a_replaced_store_and_reuses_an_unchanged_one(tmp_path, session, format):
    x = linear().example_inputs()["x"]
    for seed in (1, 2):
        path = (model := linear(seed)).save(tmp_path / "m.zarr", format=format)
        for _ in range(2):
            expected = x @ model.weights["w"] + model.weights["b"]
            np.testing.assert_allclose(session.run_simple(path, x), expected, atol=1e-4)
    assert (session.stats.cache_misses, session.stats.cache_hits) == (2, 2)


def test_a_session_does_not_hide_that_another_program_wrote_into_the_store(tmp_path, session):
    session.load_model(path := linear().save(tmp_path / "m.zarr"))
    zarr.open_group(path)["w"][0, 0] = 5
    with pytest.raises(errors.WeightsError, match=r"'w' .*another tensor, save or program"):
        session.load_model(path)


def test_a_checkpoint_of_another_architecture_lists_every_misfit(tmp_path):
    path = nbkit.save_weights(tmp_path / "w.zarr", {"w": np.ones((2, 2), np.float32), "other": np.ones(2)})
    with pytest.raises(errors.ModelError, match=r"(?s)missing: 'b'.*not in the model: 'other'.*'w' has shape \[2, 2\]"):
        linear().with_weights(nbkit.open_weights(path))
