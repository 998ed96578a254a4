import json
from dataclasses import replace

import pytest
import torch

from tests.inference.painted import CLASSES, ColourReader, Painted, colour_reader, scene
from wsseg.config.inference import InferenceSettings
from wsseg.evaluation.evidence import assess
from wsseg.evaluation.scoring import evaluate_run
from wsseg.evaluation.training_set import describe_training_set
from wsseg.evaluation.trust import Evidence, failed_checks
from wsseg.inference.predictor import Predictor

LEFT, RIGHT = (4, 4, 20, 28), (44, 4, 60, 28)
RECORDS = [scene(f"{label}_{n}", {label: LEFT}) for label in range(3) for n in range(10)]


class Faulty(ColourReader):
    """Tags all classes rightly, but `fault(logits)` makes the first class's map."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.passes = fault, 0

    def forward(self, photos):
        self.passes += len(photos)
        logits, tags = super().forward(photos)
        return torch.cat([self.fault(logits[:, :1]), logits[:, 1:]], dim=1), tags


def faulty(fault, **settings):
    return Predictor(Faulty(fault), CLASSES, InferenceSettings(size=64, **settings))


def verdicts(predictor, records=RECORDS):
    return assess(predictor, records, "train", describe_training_set(records, 3)).as_dict()


def in_the_top_right(logits):
    corner = torch.full_like(logits, -2)
    corner[..., : logits.shape[2] // 4, -logits.shape[3] // 4 :] = 2
    return corner


def test_right_masks_are_trusted_and_no_true_mask_is_read():
    unreadable = [replace(record, mask="not a mask") for record in RECORDS]
    found = verdicts(colour_reader(), unreadable)
    assert [entry["verdict"] for entry in found.values()] == ["ok"] * 3
    evidence = found["red"]["evidence"]
    assert (evidence["images"], evidence["area"], evidence["stray_pixels"]) == (10, 0.1875, 0)
    assert evidence["tag_erased"] < 0.2 and evidence["tag_kept"] == evidence["tag_half_erased"] == 1
    assert found == json.loads(json.dumps(verdicts(colour_reader()), allow_nan=False))


@pytest.mark.parametrize(
    ("fault", "checks"),
    [
        (lambda logits: logits - 9, {"empty"}),
        (lambda logits: logits.flip(3), {"misplaced"}),
        (lambda logits: logits.amax((2, 3), keepdim=True).expand_as(logits), {"floods"}),
        (lambda logits: logits / 20, {"unsure"}),
        (in_the_top_right, {"stray", "unspecific", "misplaced", "unstable"}),
    ],
)
def test_each_fault_is_named_for_its_class_alone(fault, checks):
    found = verdicts(faulty(fault))
    assert checks <= set(found["red"]["failed"])
    assert found["red"]["verdict"] == "doubtful" and found["red"]["cures"]
    assert found["green"]["verdict"] == found["blue"]["verdict"] == "ok"


def test_a_tag_filter_does_not_hide_maps_that_ignore_the_class():
    found = verdicts(faulty(in_the_top_right, min_tag_probability=0.5))["red"]["failed"]
    assert "unspecific" in found and "stray" not in found


def test_tags_that_cannot_teach_a_class_are_named():
    records = [scene(str(n), {0: LEFT, 1: RIGHT} if n < 12 else {0: LEFT}) for n in range(20)]
    found = verdicts(colour_reader(), records)
    assert [entry["failed"] for entry in found.values()] == [["everywhere"], ["never_alone"], ["few_images"]]
    assert found["green"]["reasons"] == ["100% of its images also have the tag 'red'"]
    assert assess(colour_reader(), records, "val").as_dict()["blue"]["verdict"] == "unchecked"


def test_without_a_background_a_class_may_fill_its_images_and_keep_company():
    evidence = Evidence(area=0.95, companion_share=1, mutual_share=0.3)
    assert failed_checks(evidence) == ["never_alone", "floods"]
    assert failed_checks(evidence, background=False) == []
    assert failed_checks(replace(evidence, labelled=3)) == ["floods"]
    whole = [scene(f"{label}_{n}", {label: (0, 0, 64, 32)}) for label in range(3) for n in range(10)]
    assert {entry["verdict"] for entry in verdicts(colour_reader(background=False), whole).values()} == {"ok"}


def test_the_cost_is_bounded():
    predictor = faulty(lambda logits: logits)
    assess(predictor, RECORDS * 200, "train")
    assert predictor.network.passes <= 24 * 7


@pytest.mark.parametrize(
    ("shape", "tile"),
    [((1, 1), None), ((2, 900), None), ((900, 1200), None), ((1, 500), 64), ((100, 150), 64)],
)
def test_images_of_any_shape_can_be_probed(shape, tile):
    photo = torch.zeros((3, *shape), dtype=torch.uint8)
    photo[0, :, : shape[1] // 2 + 1] = 255
    trust = assess(colour_reader(tile=tile), [Painted("a", (0,), photo)], "val")
    assert trust.evidence["red"].tag_kept == 1 and trust.finds["red"][0].prediction.any()


def test_finds_are_ranked_and_never_empty():
    records = [scene(f"{n}", {0: LEFT}) for n in range(3)] + [scene("nothing", {1: LEFT}, seen={})]
    records[1].photo[0] //= 3
    records[1].photo[0] *= 2
    finds = assess(colour_reader(), records, "val").finds
    assert [(find.name, find.group) for find in finds["red"]][2:] == [("1", "least sure")]
    assert all(find.prediction.any() for find in finds["red"]) and finds["green"] == []


def test_a_run_with_no_val_images_still_gets_verdicts_and_cures():
    scores = evaluate_run(faulty(lambda logits: logits - 9), RECORDS, [])
    assert scores.as_dict()["miou"] is None and scores.as_dict()["trust"]["red"]["verdict"] == "doubtful"
    for part in ("no score", "ok: green, blue", "red is doubtful: its mask is empty on 100%", "data.tile="):
        assert part in scores.summary()


@pytest.mark.gpu
def test_the_gpu_gives_the_cpus_verdicts():
    predictor = faulty(in_the_top_right)
    expected = [entry["failed"] for entry in verdicts(predictor).values()]
    predictor.network.cuda()
    assert [entry["failed"] for entry in verdicts(predictor).values()] == expected
