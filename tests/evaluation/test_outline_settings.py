"""Training masks choose the threshold, and whether to refine."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import wsseg
from tests.datasets import write_mask
from tests.inference.painted import colour_reader, scene
from tests.run.runs import STUDENT, assert_same_training, read_json, train, write_masks
from wsseg.cli.train import main
from wsseg.data import MaskFile
from wsseg.data.records import LabelSource
from wsseg.evaluation import outline_settings
from wsseg.evaluation.outline_settings import choose_outline_settings


def labelled(number, drawn_width, known_rows=32):
    """A red box of 16 columns, with a rim of 8 more that the model gives a probability of 0.35."""
    record = scene(f"{number}.png", {0: (0, 0, drawn_width, 32)}, seen={0: (0, 0, 16, 32)})
    record.photo[0, :, 16:24] = round(255 * (0.5 + torch.tensor(0.35).logit().item() / 4))
    record.mask[known_rows:] = 255
    write_mask(Path(record.name), record.mask)
    return replace(record, mask=None, label_source=LabelSource(MaskFile(Path(record.name), 3)))


@pytest.mark.parametrize(("drawn_width", "threshold"), [(24, 0.3), (16, 0.45)])
def test_wide_masks_lower_the_threshold_and_a_tie_keeps_it(drawn_width, threshold):
    records = [labelled(number, drawn_width) for number in range(5)]
    found = choose_outline_settings(colour_reader(threshold=0.45), records, ["threshold"])
    assert found == {"threshold": threshold}


def test_refinement_goes_where_it_wears_away_what_the_masks_hold():
    class Wide(torch.nn.Module):
        def forward(self, images):
            return images.roll(2, 3).maximum(images).round()

    model, records = colour_reader(refine=True), [labelled(number, 18) for number in range(5)]
    model.network.register_forward_pre_hook(lambda _, inputs: Wide()(*inputs))
    assert choose_outline_settings(model, records, ["refine"]) == {"refine": False}
    records = [labelled(number, 16) for number in range(5)]
    assert choose_outline_settings(model, records, ["refine"]) == {"refine": True}


def test_scribbles_a_few_masks_and_scoring_masks_choose_nothing():
    for records in (
        [labelled(number, 24, known_rows=8) for number in range(9)],
        [labelled(number, 24) for number in range(4)],
        [scene(f"{number}", {0: (0, 0, 24, 32)}) for number in range(9)],
    ):
        assert choose_outline_settings(colour_reader(), records, ["threshold"]) == {}


@pytest.mark.slow
def test_a_run_keeps_the_choice_everywhere_and_never_changes_what_the_user_set(monkeypatch):
    # An untrained network draws nothing above the usual threshold.
    monkeypatch.setitem(outline_settings.CHOICES, "threshold", (0.0,))
    write_masks(9)
    options = [*STUDENT, "data.train_masks=masks", "method.mask_lr=0"]

    run, own = train("run", *options), train("own", *options, "inference.threshold=0.4")

    metrics, config = read_json(run / "metrics.json"), yaml.safe_load((run / "config.yaml").read_bytes())
    assert metrics["fit"]["inference"]["threshold"] == metrics["protocol"]["inference"]["threshold"] == 0
    assert wsseg.load(run).settings.threshold == config["inference"]["threshold"] == 0
    assert wsseg.load(own).settings.threshold == 0.4
    assert read_json(own / "metrics.json")["fit"]["inference"].keys() == {"refine"}
    main([f"resume={run}"])
    assert read_json(run / "metrics.json") == metrics
    assert_same_training(run, own)
