import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from mink.data import Classes, Feature, Preprocessing, Sample
from mink.errors import InputError
from mink.inference import Predictor, Segmenter, Views, load_model, save_model
from tests.scans import yard
from tests.segmenters import untrained


@pytest.fixture
def model():
    architecture = {"name": "unet", "channels": [8, 8], "depths": [1, 1], "stem_channels": 8}
    preprocessing = Preprocessing(0.3, (Feature("intensity", 2000.0, 900.0), Feature.named("voxel_offset")))
    return Segmenter.create(architecture, Classes.parse({"sol": 2, "bâti": [6, 7]}), preprocessing, {"name": "folder"})


@pytest.fixture
def path(model, tmp_path):
    save_model(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_the_file_alone_gives_the_same_labels(model, path):
    positions, _, intensity = yard(0)
    sample, state = Sample(positions, extras={"intensity": intensity}), torch.get_rng_state()
    loaded = load_model(path)
    assert torch.equal(state, torch.get_rng_state())
    assert (loaded.classes, loaded.preprocessing, loaded.dataset) == (model.classes, model.preprocessing, model.dataset)
    labels = model.label(sample)
    assert set(labels) == {0, 1}
    assert np.array_equal(loaded.label(sample), labels)
    assert model.network.training


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(format_version=2), "format version 2.*Upgrade"),
        (lambda d: d["architecture"].update(name="os.system"), "no network 'os.system'"),
        (lambda d: d["architecture"].update(channels=[10**6, 10**6]), "do not fit its network"),
        (lambda d: d.pop("classes"), "damaged description"),
    ],
)
def test_an_edited_description_is_refused(path, edit, message):
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["mink"])
    edit(description)
    save_file(load_file(path), path.with_name("edited"), {"mink": json.dumps(description)})
    with pytest.raises(InputError, match=message):
        load_model(path.with_name("edited"))


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_cut_file_is_refused(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        load_model(path)


def test_other_weights_are_refused(tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "other")
    with pytest.raises(InputError, match="no description"):
        load_model(tmp_path / "other")


def test_a_changed_weight_is_refused(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged: its weights are not those that were saved"):
        load_model(path)


def test_a_model_keeps_its_views_and_a_predictor_uses_them(tmp_path):
    views = Views(3, True, [0.9, 1.0])
    save_model(replace(untrained("constant"), views=views), tmp_path / "model")
    assert Predictor(tmp_path / "model").views == views
    assert Predictor(tmp_path / "model", views=Views()).views == Views()
