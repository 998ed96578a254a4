"""Finding and reading pretrained weights: a local file or folder, or a model on the Hugging Face hub."""

import argparse
import contextlib
import json
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_STATE_KEYS = ("state_dict", "model", "model_state_dict")  # under which training scripts save a state dict
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_HUB_TIMEOUT_SECONDS = 10


def read_weights(source: str) -> dict[str, Tensor]:
    """The state dict in a file, a folder or a hub model."""
    path = Path(source).expanduser()
    if not path.is_file():
        path = _require(source, *_WEIGHTS_FILES)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm saves its arguments too
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
        raise ValueError(
            f"model.weights: '{path}' is not a whole safetensors or PyTorch file of tensors and plain values."
        ) from error
    if isinstance(saved, dict) and "wsseg" in saved:
        raise ValueError(f"model.weights: '{path}' is a wsseg checkpoint. Use init=, resume= or teacher=.")
    for state in [saved, *map(saved.get, _STATE_KEYS)] if isinstance(saved, dict) else []:
        if isinstance(state, dict) and state and all(isinstance(each, Tensor) for each in state.values()):
            return state
    raise ValueError(
        f"model.weights: '{path}' holds no state dict, neither as a whole nor under {', '.join(_STATE_KEYS)}."
    )


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], source: str, model_name: str, skip: tuple[str, ...] = ()
) -> None:
    """Take every weight of `model` from those of a network that it may be a part of.

    Layers outside the model's own, such as a classifier, are passed over, as are those named in `skip`.
    """
    own = {name: tensor for name, tensor in model.state_dict().items() if "num_batches_tracked" not in name}
    weights = {name: each for name, each in _part_with(own, weights, source) if not name.startswith(skip)}
    if mismatch := next(_mismatches(own, weights), None):
        raise ValueError(
            f"model.weights: '{source}' does not fit model={model_name}: {mismatch}. "
            "Choose the model that the weights were made for."
        )
    model.load_state_dict({name: weights.get(name, tensor) for name, tensor in model.state_dict().items()})


def _part_with(
    own: Mapping[str, Tensor], weights: Mapping[str, Tensor], source: str
) -> Iterator[tuple[str, Tensor]]:
    """The weights under the prefix, such as "module." or "backbone.", that has all of the names in `own`."""
    first = next(iter(own), "")
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(f".{first}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + name in weights for name in own)]
    if own.keys() <= weights.keys() or not prefixes:
        prefixes = [""]
    if len(prefixes) > 1:
        raise ValueError(
            f"model.weights: '{source}' holds the model several times, under {' and '.join(prefixes)} "
            "Save the one that you want in a file of its own."
        )
    [prefix] = prefixes
    return ((name.removeprefix(prefix), each) for name, each in weights.items() if name.startswith(prefix))


def _mismatches(own: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Iterator[str]:
    for name, tensor in own.items():
        if name not in weights:
            yield f"it has no '{name}'"
        elif weights[name].shape != tensor.shape:
            yield f"its '{name}' is {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
    # A deeper model of the same family holds all of a shallower one's names.
    families = {name.split(".")[0] for name in own}
    for name in weights:
        is_needless = name.endswith(("mask_token", "num_batches_tracked"))
        if name not in own and name.split(".")[0] in families and not is_needless:
            yield f"it has '{name}', which this model lacks"


def read_config(source: str, name: str = "config.json") -> dict[str, Any]:
    """A JSON file that comes with the weights, or {} if there is none."""
    path = _find(source, name)
    try:
        return {} if path is None else dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"model.weights: '{path}' is not a JSON object ({error}).") from error


def _require(source: str, *names: str) -> Path:
    for name in names:
        if path := _find(source, name):
            return path
    raise FileNotFoundError(f"model.weights: '{source}' holds no {' or '.join(names)}.")


def _find(source: str, name: str) -> Path | None:
    """A file of the saved model that `source` is, or is the weights of."""
    path = Path(source).expanduser()
    if path.is_file() and path.name not in _WEIGHTS_FILES:
        return None
    if path.exists():
        found = path / name if path.is_dir() else path.with_name(name)
        return found if found.is_file() else None
    if not _HUB_NAME.fullmatch(source) or source.endswith(_FILE_SUFFIXES):
        raise FileNotFoundError(
            f"model.weights: there is no file or folder '{source}'. "
            "Give a path, a hub name such as timm/resnet50.a1_in1k, or null."
        )
    return _from_hub(source, name)


def download(repository: str, name: str) -> Path:
    """A file of a hub model, from the hub's cache if it is there."""
    if path := _from_hub(repository, name):
        return path
    raise FileNotFoundError(f"The hub model '{repository}' holds no {name}.")


def _from_hub(repository: str, name: str) -> Path | None:
    import huggingface_hub as hub  # slow to import

    if cached := hub.try_to_load_from_cache(repository, name):
        return Path(cached) if isinstance(cached, str) else None  # The cache notes missing files too.
    try:
        # One plain request first: the download itself retries a dead connection for a long time.
        with contextlib.suppress(hub.errors.EntryNotFoundError):
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=_HUB_TIMEOUT_SECONDS)
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # the hub's releases raise the errors of three different HTTP libraries
        if isinstance(error, hub.errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            return None  # The hub itself says so.
        raise OSError(
            f"model.weights: could not get {name} of '{repository}' from the Hugging Face hub "
            f"({type(error).__name__}). Check the name, or download the model elsewhere and give its local "
            "file or folder: model.weights=/path/to/model.safetensors"
        ) from error
