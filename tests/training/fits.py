"""Tiny modules, data and stock Trainers."""

import os
from functools import partial

import lightning as L
import torch
from torch.utils.data import DataLoader

import wsseg
from wsseg.training.run.ranks import run_on_local_ranks

CLASSES = ["a", "b"]
ALL_PHASES = {"mask_start": 0.2, "switch_start": 0.4, "teach_start": 0.7, "switch_tau": 0.01}
TINY_VIT = {"vit": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}, "head_channels": 16}


def shapes(**changes):
    settings = {
        "size": 32,
        "num_train": 10,
        "num_val": 5,
        "num_classes": 2,
        "batch_size": 4,
        "num_workers": 0,
    }
    return wsseg.TaggedDataModule(name="shapes", **{**settings, **changes})


def segmenter(classes=CLASSES, backbone="resnet_tiny", **changes):
    torch.manual_seed(0)
    arguments = {"weights": None, "method": ALL_PHASES, "crop_size": 32, "model": {"head_channels": 16}}
    return wsseg.WeakSegmenter(classes, backbone, **{**arguments, **changes})


def trainer(**changes):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    checkpoints = any(isinstance(one, L.pytorch.callbacks.Checkpoint) for one in changes.get("callbacks", ()))
    return L.Trainer(**{"accelerator": "cpu", "enable_checkpointing": checkpoints, **quiet, **changes})


def fit(module, data, **changes):
    fitted = trainer(**{"max_steps": 6, "limit_val_batches": 0, **changes})
    fitted.fit(module, data)
    return fitted


def _save_result(job):
    rank = int(os.environ["RANK"])
    torch.save(job(rank), f"rank_{rank}.pt")


def on_ranks(job, count=2):
    """The results of `job(rank)` in processes that a Trainer with so many devices joins."""
    run_on_local_ranks(partial(_save_result, job), count)
    return [torch.load(f"rank_{rank}.pt", weights_only=False) for rank in range(count)]


def samples(count=6, shape=(21, 37), masks=True):
    generator = torch.Generator().manual_seed(0)
    made = []
    for number in range(count):
        mask = torch.zeros(shape, dtype=torch.int64)
        mask[4:12, 3 + number : 15 + number] = 1 + number % 2
        image = torch.rand(3, *shape, generator=generator) / 4 + (mask == torch.arange(3)[:, None, None]) / 2
        made.append({"image": image, "tags": torch.eye(2)[number % 2], **({"mask": mask} if masks else {})})
    return made


def loader(**changes):
    return DataLoader(samples(**changes), batch_size=4)


def assert_same_weights(module, other):
    torch.testing.assert_close(module.network.state_dict(), other.network.state_dict(), rtol=0, atol=0)
