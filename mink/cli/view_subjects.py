"""What `mink view` shows: a file, or a sample of a dataset, with a model's prediction if there is one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mink.cli.data_settings import dataset_spec
from mink.cli.mistakes import check_classes
from mink.data import DATASETS, Batch, Classes, Feature, Preprocessing, Sample, Window, read_scan
from mink.data.datasets.folder import find_label_field, label_codes
from mink.data.readers import field_name
from mink.data.scenes import Scenes
from mink.data.stream import TrainingStream
from mink.data.transforms import create_transforms
from mink.data.windows import Group
from mink.errors import InputError, suggest
from mink.inference import Predictor, Segmenter
from mink.reporting.colorings import Subject, classes_of_codes

# Where `mink predict` puts the classes in a file that has no field for them.
_PREDICTED_FIELD = "predicted_label"


def file_subject(path: Path, data: dict[str, Any], predictor: Predictor | None, field: str | None) -> Subject:
    """The prediction is the model's, or else the codes in the file's `field`."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Set input to one scan in it.")
    trained_on = {} if predictor is None else predictor.model.dataset
    scan = read_scan(path, columns=data["columns"] or trained_on.get("columns"))
    usual = trained_on.get("label_field")
    wanted = data["label_field"] or (usual if field_name(str(usual)) in scan.extras else None)
    truth_field = find_label_field(scan, wanted, required=wanted is not None)
    truth = None if truth_field is None else label_codes(scan, truth_field)
    if predictor is not None:
        classes, predicted = predictor.model.classes, predictor.label(scan).labels
        return Subject(replace(scan, labels=None if truth is None else classes.encode(truth)), classes, predicted)
    name = field_name(field or _PREDICTED_FIELD)
    if field is not None and name not in scan.extras:
        raise InputError(f"{path} has no field '{name}' to take the prediction from. {suggest(name, scan.extras)}")
    stored = label_codes(scan, name) if name in scan.extras else None
    if not (codes := [own for own in (truth, stored) if own is not None]):
        return Subject(scan)
    is_asprs = path.suffix.lower() in (".las", ".laz") and truth_field == "classification"
    classes = _classes(data) or classes_of_codes(np.concatenate(codes), str(path), asprs=is_asprs)
    labels, from_file = (None if own is None else classes.encode(own) for own in (truth, stored))
    return Subject(replace(scan, labels=labels), classes, from_file)


def dataset_subject(
    data: dict[str, Any], predictor: Predictor | None, split: str | None, sample: int | str, seed: int | None
) -> Subject:
    """A scene, or the window that ends with it. With a `seed`, the voxels of one training draw from that."""
    model = None if predictor is None else predictor.model
    scenes = _scenes(data, model, split, training=seed is not None)
    number, window = _scene_number(scenes, sample), scenes.preprocessing.window
    group = next(group for group in scenes.groups(window, scoring=False) if number in group.scenes)
    if seed is None:
        frames = [scenes[number] for number in group.scenes]
        cloud = frames[0] if window is None else scenes.stacked(group, frames)
        if predictor is None:
            predicted = None
        elif window is None:
            predicted = predictor.label(cloud).labels
        else:
            predicted = predictor.model.label(cloud, backend=predictor.backend)
    else:
        batch = _training_draw(scenes, group, data, seed)
        cloud = _as_points(batch, scenes.preprocessing, f"{batch.names[0]}, augmented with seed {seed}")
        predicted = None if predictor is None else _label_voxels(predictor, batch)
    extras = cloud.extras if cloud.frames is None else cloud.extras | {"frame": cloud.frames}
    return Subject(replace(cloud, extras=extras), scenes.classes, predicted)


def _classes(data: dict[str, Any]) -> Classes | None:
    if data["classes"] is not None:
        check_classes(data["classes"])
        return Classes.parse(data["classes"])
    return None if data["card"] is None else Classes.from_card(data["card"])


def _scenes(data: dict[str, Any], model: Segmenter | None, split: str | None, *, training: bool) -> Scenes:
    """A model brings its classes and inputs, and its dataset unless the settings name one."""
    spec = {key: value for key, value in dataset_spec(data).items() if value is not None}
    if "name" not in spec and model is None:
        raise InputError("There is nothing to show. Add input=FILE, data=NAME, experiment=NAME or checkpoint=FILE.")
    if "name" not in spec and training:
        raise InputError("A model file does not keep its augmentation. Add the run's experiment=NAME or data=NAME.")
    try:
        dataset = DATASETS.create(spec if model is None or "name" in spec else {**model.dataset, **spec})
    except InputError as error:
        # Simulated datasets take no root, so one that is not set cannot be passed on for the dataset to refuse.
        if "required argument: 'root'" in str(error):
            raise InputError("data.root is not set. Add data.root=DIR, the dataset's folder.") from None
        raise
    split = split or (data["train_split"] if training else data.get("val_split", "val"))
    if model is not None:
        return Scenes(dataset, split, model.classes, model.preprocessing)
    if (classes := _classes(data)) is None:
        raise InputError("data.classes is not set. Add it or data.card, or show one file with input=FILE.")
    window = None if data["window_frames"] is None else Window(data["window_frames"], data["window_spacing"])
    # Only a training draw is voxelised.
    voxel_size = data["voxel_size"] if training else 1.0
    features = tuple(map(Feature.named, data["features"]))
    preprocessing = Preprocessing(voxel_size, features, window, data["voxel_height"], data["average_points"])
    return Scenes(dataset, split, classes, preprocessing)


def _scene_number(scenes: Scenes, sample: int | str) -> int:
    names = [scene.name for scene in scenes.listed]
    if sample in names:
        return names.index(str(sample))
    if type(sample) is int and 0 <= sample < len(names):
        return sample
    raise InputError(
        f"sample is {sample!r}. Give a number from 0 to {len(names) - 1}, or the name of a scene of {scenes.split}, "
        f"such as {names[0]}."
    )


def _training_draw(scenes: Scenes, group: Group, data: dict[str, Any], seed: int) -> Batch:
    augment = create_transforms(data["augment"] or {})
    stream = TrainingStream(
        scenes, [group], scenes.preprocessing, augment, data["crop_voxels"], 1, seed, data["max_voxels"]
    )
    if not len((batch := stream[0]).features):
        raise InputError(f"With seed={seed}, nothing of {batch.names[0]} is in the crop. Try another seed or sample.")
    return batch


def _as_points(batch: Batch, preprocessing: Preprocessing, name: str) -> Sample:
    """The voxels' middles, with their inputs back in the files' units."""
    voxels = batch.coordinates[:, 1:].numpy()
    own = batch.features.split([feature.channels for feature in preprocessing.features], dim=1)
    inputs = {
        feature.name: values.numpy() * feature.std + feature.mean
        for feature, values in zip(preprocessing.features, own, strict=True)
    }
    return Sample(
        positions=(voxels[:, :3] + 0.5) * preprocessing.voxel_shape,
        labels=batch.labels.numpy(),
        colors=inputs.get("color"),
        normals=inputs.get("normal"),
        frames=None if preprocessing.window is None else voxels[:, 3],
        extras={key: values[:, 0] for key, values in inputs.items() if values.shape[1] == 1},
        name=name,
    )


def _label_voxels(predictor: Predictor, batch: Batch) -> np.ndarray:
    model = predictor.model
    with model.evaluating():
        return model.network(batch.tensor(predictor.backend).to(model.device)).features.argmax(dim=1).cpu().numpy()
