"""Small networks and photos whose right masks are known."""

import functools
import json

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from wsseg.checkpoint import describe
from wsseg.config.inference import InferenceSettings
from wsseg.inference.predictor import Predictor
from wsseg.models import build_network

CLASSES = ("red", "green", "blue")
RESNET = {"name": "resnet_tiny", "head_channels": 32}
DINOV2 = {
    "name": "dinov2_small",
    "head_channels": 32,
    "subpixel": True,
    "vit": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2},
}


class ColourNetwork(torch.nn.Module):
    """Class k is where channel k stands out. Any further classes are never seen."""

    size_multiple = 4

    def __init__(self, num_classes=3):
        super().__init__()
        self.mix = torch.nn.Conv2d(3, num_classes, 1).requires_grad_(False)
        self.mix.weight.zero_()[:3, :, 0, 0] = 15 * torch.eye(3) - 5
        self.mix.bias.fill_(-4)
        self.seen = []

    def forward(self, photos):
        self.seen.append(tuple(photos.shape))
        logits = self.mix(F.avg_pool2d(photos, 4))
        return logits, logits.amax(dim=(2, 3))


def colour_predictor(classes=CLASSES, size=96, **settings):
    return Predictor(ColourNetwork(len(classes)), classes, InferenceSettings(size, **settings))


def blocks(height, width):
    """A grey photo (3, H, W) with a red block at the top left and a smaller blue one at the bottom right."""
    photo = torch.full((3, height, width), 100, dtype=torch.uint8)
    mask = np.zeros((height, width), np.uint8)
    for value, rows, columns in (
        (1, slice(height // 8, height // 2), slice(width // 8, width // 2)),
        (3, slice(5 * height // 8, 7 * height // 8), slice(5 * width // 8, 7 * width // 8)),
    ):
        photo[:, rows, columns] = 25
        photo[value - 1, rows, columns] = 230
        mask[rows, columns] = value
    return photo, mask


def clouds(height, width, seed=0):
    """A photo (3, H, W) of smooth patches of colour, with grain."""
    generator = torch.Generator().manual_seed(seed)
    patches = F.interpolate(torch.rand(1, 3, 4, 4, generator=generator), (height, width), mode="bicubic")[0]
    grain = 0.02 * torch.randn(3, height, width, generator=generator)
    return ((patches + grain).clamp(0, 1) * 255).to(torch.uint8)


def to_pil(photo):
    return Image.fromarray(photo.permute(1, 2, 0).numpy())


def trained_network(spec):
    """A real network, trained just enough to mark the brightest channel of `clouds`. Do not change it."""
    return _train(json.dumps(spec))


@functools.cache
def _train(spec):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = build_network(json.loads(spec), len(CLASSES)).train()
    optimiser = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], 2e-2)
    side = network.size_multiple * (64 // network.size_multiple)
    for step in range(40):
        photos = torch.stack([clouds(side, side, 4 * step + index) for index in range(4)]) / 255
        logits, _ = network(photos)
        colours = F.interpolate(photos, logits.shape[2:])
        targets = (colours >= colours.amax(dim=1, keepdim=True).clamp(min=0.6)).float()
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(logits, targets).backward()
        optimiser.step()
    return network.eval()


def make_checkpoint(spec=RESNET, classes=CLASSES, config=None, **settings):
    network = trained_network(spec)
    return {
        "state_dict": {f"network.{name}": weight.clone() for name, weight in network.state_dict().items()},
        "wsseg": describe(network.spec, classes, InferenceSettings(**{"size": 64, **settings}), config or {}),
    }


def save_checkpoint(path, *arguments, **keywords):
    torch.save(make_checkpoint(*arguments, **keywords), path)
    return path


def maps_of(predictor, images):
    """Each image's maps and tag probabilities."""
    return [(result.maps, torch.from_numpy(result.tags)) for result in predictor.segment(images, maps=True)]
