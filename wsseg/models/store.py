"""A frozen backbone's features, kept on disk between runs and commands."""

import contextlib
import functools
import hashlib
import math
import os
import shutil
import time
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from wsseg.models.features import Features
from wsseg.models.network import Network
from wsseg.ops.kernels.build import cache_folder

_CAP_VARIABLE, _DEFAULT_CAP_GB = "WSSEG_FEATURE_CACHE_GB", 10
_SPARE_DISK_BYTES = 2 * 10**9  # left free for the run's own files
_SURVEYS_PER_CAP = 32  # Other processes write too, so the folder is measured this often as it fills.
_DIGEST_BYTES = hashlib.sha256().digest_size


class FeatureStore:
    """`network.encode` for a backbone whose weights no longer change, computing each image's features once.

    An image's features have the same bits whether they were found or computed, and in whatever batch it came.
    Only a CPU uses the disk: a GPU computes features faster than it could read them.

    Args:
        network: In eval mode. After a change to its backbone's weights, make a new store.

    Example:
        store = FeatureStore(network.eval())
        features = store.encode(torch.rand(2, 3, 224, 224))
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._files = _Files(cache_folder() / "features", _cap_in_bytes())

    @torch.no_grad()
    def tokens(self, images: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
        """Images (N, 3, H, W), uint8 or in [0, 1] -> (N, h, w, layers * D) in `dtype`, the deepest last."""
        if not images.is_cpu:
            return self._computed(images, dtype)
        tokens = [self._found_or_computed(image, dtype) for image in images.split(1)]
        with torch.autocast("cpu", enabled=False):  # which would refuse the other 16-bit type
            return torch.cat(tokens)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Features:
        """Images (N, 3, H, W) in [0, 1] -> their `Features`, unrounded. Only a transformer's are kept."""
        if not (images.is_cpu and self._gives_only_tokens):
            return self._network.encode(images)
        return Features.from_tokens(
            self.tokens(images, self._network.mean.dtype), self._network.backbone.channels
        )

    def _computed(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        images = images.clone(memory_format=torch.channels_last)  # The layout decides how sums round.
        features = self._network.encode(images / 255 if images.dtype == torch.uint8 else images)
        maps = features.deep if features.layers is None else torch.cat([features.layers, features.deep], 1)
        return maps.permute(0, 2, 3, 1).to(dtype).contiguous()

    def _found_or_computed(self, image: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._files.cap:
            return self._computed(image, dtype)
        precision = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = _digest(self._identity, image, dtype, precision, torch.get_num_threads())
        if content := self._files.read(key):
            return safetensors.torch.load(content)["tokens"]
        tokens = self._computed(image, dtype)
        self._files.write(key, safetensors.torch.save({"tokens": tokens}))
        return tokens

    @functools.cached_property
    def _sample(self) -> Features:
        """The features of a fixed image. They differ wherever settings or code make any features differ."""
        side, generator = 4 * self._network.size_multiple, torch.Generator().manual_seed(0)
        image = torch.rand(1, 3, side, side, generator=generator, dtype=self._network.mean.dtype)
        with torch.autocast("cpu", enabled=False):
            return self._network.encode(image)

    @property
    def _gives_only_tokens(self) -> bool:
        return self._sample.detail is None and self._sample.middle is None

    @functools.cached_property
    def _identity(self) -> str:
        """Of all that features depend on, besides the image and the call."""
        weights = self._network.backbone.state_dict()
        machine = torch.__version__, sorted(torch.cpu.get_capabilities().items())
        return _digest(machine, *weights, *weights.values(), *self._sample)


class _Files:
    """Bytes by key, in a folder of at most `cap` bytes. What cannot be read or written counts as missing.

    A file starts with a digest of its key and content, so it needs no lock: one that is damaged, or that
    another process is still writing, is passed over.
    """

    def __init__(self, folder: Path, cap: int) -> None:
        self.cap, self._folder, self._started = cap, folder, time.time()
        self._room, self._is_full = 0, False

    def read(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest != _seal(key, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # marks it as recently used
        return content

    def write(self, key: str, content: bytes) -> None:
        size = _DIGEST_BYTES + len(content)
        with contextlib.suppress(OSError):
            if self._room < size and not self._is_full:
                self._room = self._make_room(max(size, self.cap // _SURVEYS_PER_CAP))
                self._is_full = self._room < size
            if self._room >= size:
                self._room -= size
                self._path(key).write_bytes(_seal(key, content) + content)

    def _make_room(self, wanted: int) -> int:
        """Delete the least recently used files, and return how many of `wanted` bytes may be written.

        Files used since the start stay, or a set larger than the cap would never find any of its own.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        files = []
        for path in self._folder.glob(self._path("*").name):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        free = shutil.disk_usage(self._folder).free - _SPARE_DISK_BYTES
        room = min(self.cap - sum(size for _, size, _ in files), free)
        for last_used, size, path in sorted(files):
            if room >= wanted or last_used >= self._started:
                break
            path.unlink(missing_ok=True)
            room += size
        return min(room, wanted)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.tokens"


def _cap_in_bytes() -> int:
    text = os.environ.get(_CAP_VARIABLE) or _DEFAULT_CAP_GB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 10**9)
    raise ValueError(f"{_CAP_VARIABLE} must be a number of gigabytes, or 0 for no cache, but is {text!r}.")


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _digest(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(repr((part.dtype, part.shape)).encode())
            digest.update(part.contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()
