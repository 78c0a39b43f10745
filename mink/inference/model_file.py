"""Saving and loading models. Loading runs no code from the file.

A model file is a safetensors file of the weights, whose metadata describes the rest of the model as JSON. A training
checkpoint holds the same description, so it can be loaded as a model too.
"""

import json
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mink.architectures import ZOO
from mink.data import Classes, Preprocessing
from mink.errors import InputError
from mink.inference.segmenter import Segmenter, Usage
from mink.inference.tta import Views
from mink.nn.int8 import check_ranges
from mink.registry import Spec
from mink.storage import check_version, replacing

FORMAT_VERSION = 1
CHECKPOINT_VERSION = 1
# Where a model file's metadata, and a checkpoint, keep what is mink's own.
METADATA_KEY = "mink"
# Where a checkpoint keeps the moving average of the weights, among the states of its callbacks.
AVERAGED_WEIGHTS_KEY = "Averaging"

BUNDLED = {"airborne": Path(__file__).with_name("airborne.safetensors")}

_REMEDY = "Give a run folder, or its model.safetensors, best.safetensors or checkpoints/last.ckpt."
_OWN_NETWORKS = {spec["name"] for spec in ZOO.values()}
_ZIP_SIGNATURE = b"PK\x03\x04"


def save_model(model: Segmenter, path: str | Path) -> None:
    """Write a model to one safetensors file, whole or not at all.

    Args:
        model: The network with its classes and preprocessing. It may be on any device.
        path: The file to write, which replaces any file of that name. Missing folders are made.
    """
    content = model_to_bytes(model)
    with replacing(Path(path).expanduser()) as file:
        file.write(content)


def load_model(path: str | Path) -> Segmenter:
    """Load a trained model. No code from the file is run, so a plugin's network must be registered first.

    Args:
        path: A model file, a run's `checkpoints/last.ckpt`, or a run folder. A folder gives its `model.safetensors`,
            or its checkpoint if the run has not finished. A checkpoint gives the moving average of the weights if the
            run keeps one. "airborne" is the bundled model, unless a file or run of that name exists.

    Returns:
        The model, on the CPU and in evaluation mode.

    Raises:
        InputError: If the file is missing, unreadable, damaged, of a newer format, or no mink model.

    Example:
        >>> import tempfile
        >>> from mink.data import Classes, Feature, Preprocessing
        >>> from mink.inference import Segmenter, load_model, save_model
        >>> network = {"name": "unet", "channels": [8, 8], "depths": [1, 1]}
        >>> classes, inputs = Classes.parse({"ground": 2, "roof": 6}), Preprocessing(0.5, (Feature.named("constant"),))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_model(Segmenter.create(network, classes, inputs, {}), f"{folder}/model.safetensors")
        ...     load_model(folder).classes.names
        ('ground', 'roof')
    """
    path = find_model(path)
    with _reading(path), path.open("rb") as file:
        # Eight bytes give the length of a JSON header. Looking first spares reading a large file of another kind.
        start = file.read(9)
        content = start + file.read() if start[8:] == b"{" else start
    return _model_from_checkpoint(path) if start.startswith(_ZIP_SIGNATURE) else model_from_bytes(content, path)


def find_model(path: str | Path) -> Path:
    """The file that `load_model` reads for `path`."""
    bundled, path = BUNDLED.get(str(path).lower()), Path(path).expanduser()
    with _reading(path):
        files = [path / "model.safetensors", path / "checkpoints" / "last.ckpt"] if path.is_dir() else [path]
        # A user's own run of that name comes first, as it did before any model was bundled.
        if (found := next((file for file in files if file.is_file()), bundled)) is None:
            hint = f" Or name a bundled model: {', '.join(BUNDLED)}." if path.name == str(path) else ""
            place = "model or checkpoint in" if path.is_dir() else "file"
            raise InputError(f"There is no {place} {path}. {_REMEDY}{hint}")
    return found


def describe_model(model: Segmenter) -> dict[str, Any]:
    """All of `model` but its weights, ready for JSON."""
    description = {
        "format_version": FORMAT_VERSION,
        "architecture": model.architecture,
        "classes": model.classes.as_dict(),
        "preprocessing": model.preprocessing.as_dict(),
        "dataset": model.dataset,
        "views": asdict(model.views),
    }
    if model.usage != Usage():
        description["usage"] = asdict(model.usage)
    if model.int8_ranges:
        description["int8_ranges"] = dict(model.int8_ranges)
    return description


def model_to_bytes(model: Segmenter) -> bytes:
    """The content of a model file."""
    weights = {}
    for name, value in model.network.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"A model file holds only tensors, and the network's '{name}' is none. Make it a buffer.")
        # Copies, because safetensors refuses tied weights.
        weights[name] = value.cpu().contiguous().clone()
    description = describe_model(model) | {"checksum": _checksum(weights)}
    return safetensors.torch.save(weights, {METADATA_KEY: json.dumps(description)})


def model_from_bytes(content: bytes, path: Path) -> Segmenter:
    """The model in the `content` of the model file `path`. safetensors' own file reader needs a UTF-8 path."""
    try:
        weights = safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged or is no model file ({error}). {_REMEDY}") from None
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    if METADATA_KEY not in metadata:
        raise InputError(f"{path} holds weights but no description of a mink model. {_REMEDY}")
    return _build(path, metadata[METADATA_KEY], weights, _checksum(weights))


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The content of a training checkpoint, once its checksums and its format version have been checked."""
    damaged = (
        f"{path} is damaged or is no mink checkpoint. Put a copy in its place, or delete it: resuming then scores "
        "the run's model.safetensors if it has one, and otherwise trains from the start."
    )
    with _reading(path):
        file = path.open("rb")
    with file:
        try:
            # torch writes a checksum for each tensor, but loads a block of zeros without a word.
            is_whole = zipfile.ZipFile(file).testzip() is None
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True) if is_whole else {}
            version = checkpoint[METADATA_KEY]["format_version"]
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} holds Python objects that could run code, so mink does not load it. "
                "The state_dict() of a plugin's callback, loss or optimiser may hold only tensors and plain values."
            ) from None
        except MemoryError:
            raise
        # Damage to the archive's index gives errors of many types.
        except Exception:
            raise InputError(damaged) from None
    check_version(path, version, CHECKPOINT_VERSION)
    return checkpoint


def weight_shapes(architecture: Spec, classes: Classes, preprocessing: Preprocessing) -> dict[str, torch.Size | None]:
    """The shape of each entry in the state dict of such a model's network, or None for that of a lazy module.

    mink's own networks are built on the meta device, so a description cannot make us allocate more than its file holds.
    A plugin's is really built, since its constructor may read tensor values or cache tensors.
    """
    device = torch.device("meta") if architecture["name"] in _OWN_NETWORKS else nullcontext()
    with torch.random.fork_rng(devices=[]), device:
        weights = Segmenter.create(architecture, classes, preprocessing, {}).network.state_dict()
    return {name: None if is_lazy(weight) else weight.shape for name, weight in weights.items()}


def _model_from_checkpoint(path: Path) -> Segmenter:
    checkpoint = read_checkpoint(path)
    if "model" not in checkpoint[METADATA_KEY]:
        raise InputError(
            f"{path} was written by mink 0.1.0, whose checkpoints do not describe their model. Resume the run with "
            "resume=true: its next checkpoint can be loaded, and so can its model.safetensors."
        )
    weights = checkpoint["callbacks"].get(AVERAGED_WEIGHTS_KEY) or {
        name.removeprefix("network."): value
        for name, value in checkpoint["state_dict"].items()
        if name.startswith("network.")
    }
    return _build(path, checkpoint[METADATA_KEY]["model"], weights, None)


def _build(path: Path, text: str, weights: Mapping[str, Tensor], checksum: int | None) -> Segmenter:
    """The model that the JSON `text` describes. `checksum` is that of `weights`, unless they are checked already."""
    with _parsing(path):
        description = json.loads(text)
        check_version(path, description["format_version"], FORMAT_VERSION)
        architecture, dataset = description["architecture"], dict(description["dataset"])
        classes = Classes.from_dict(description["classes"])
        preprocessing = Preprocessing.from_dict(description["preprocessing"])
        views, usage = Views(**description.get("views", {})), Usage(**description.get("usage", {}))
        is_whole = checksum is None or checksum == description["checksum"]
        is_own = architecture["name"] in _OWN_NETWORKS
    # An error in a plugin's constructor is no fault of the file's.
    with _parsing(path) if is_own else nullcontext():
        expected = weight_shapes(architecture, classes, preprocessing)
    for name in sorted(expected.keys() | weights.keys()):
        if name not in expected or name not in weights or expected[name] not in (None, weights[name].shape):
            remedy = _REMEDY if is_own else f"Use the plugin's network '{architecture['name']}' as it was in training."
            raise InputError(f"{path} has weights that do not fit its network, from '{name}' on. {remedy}")
    if not is_whole:
        raise InputError(f"{path} is damaged: its weights are not those that were saved. Copy it again.")
    with torch.random.fork_rng(devices=[]):
        model = Segmenter.create(architecture, classes, preprocessing, dataset)
    model.network.load_state_dict(weights)
    model.network.eval()
    with _parsing(path):
        check_ranges(model.network, ranges := description.get("int8_ranges", {}))
    return replace(model, views=views, usage=usage, int8_ranges=ranges)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check the path and its permissions.") from None


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has a damaged description ({error!r}). {_REMEDY}") from None


def _checksum(weights: Mapping[str, Tensor]) -> int:
    """safetensors checks only lengths, and a download that broke off may leave a file of full length."""
    checksum = 0
    for name in sorted(weights):
        checksum = zlib.crc32(weights[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
