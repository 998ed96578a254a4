"""Steps and training sets of made-up features, where the right mask is known."""

import dataclasses

import torch

from wsseg.method import Step, TrainingSet
from wsseg.models import Features


def step_with(**fields):
    required = [field.name for field in dataclasses.fields(Step) if field.default is dataclasses.MISSING]
    return Step(**dict.fromkeys(required) | fields)


def step_of(tokens, tags, side=None, **fields):
    """From tokens (N, h, w, D), with masks of `side`."""
    count, grid, side = len(tags), tokens.shape[1], side or tokens.shape[1]
    features = tokens.permute(0, 3, 1, 2)
    return step_with(
        **{"images": torch.rand(count, 3, side, side), **fields},
        tags=tags,
        features=features,
        levels=Features(features),
        valid=torch.ones(count, 1, side, side, dtype=torch.bool),
        coarse_valid=torch.ones(count, 1, grid, grid, dtype=torch.bool),
    )


def with_labels(step, known, has_boxes=False):
    """`known` is of the first images."""
    every = torch.full((len(step.tags), *known.shape[1:]), 0.5)
    every[: len(known)] = known
    return dataclasses.replace(
        step, known=every, has_boxes=(torch.arange(len(every)) < len(known)) & has_boxes
    )


def training_set(step, num_labelled=0, maps=None):
    return TrainingSet(
        classes=tuple("abc"[: step.tags.shape[1]]),
        tags=step.tags,
        labelled=torch.arange(num_labelled),
        background=step.background,
        device=torch.device("cpu"),
        memory=2**33,
        seed=0,
        steps=lambda rows: map(step.select, rows.split(32)),
        maps=maps,
    )
