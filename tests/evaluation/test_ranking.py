from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from tests.inference.painted import Painted
from wsseg.evaluation import ranking
from wsseg.evaluation.ranking import expected_tags, images_to_label
from wsseg.evaluation.survey import Doubts, Sketch

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Done(Painted):
    has_labels = True


def image(*kinds, tags=(0,), doubt=0.1, done=False):
    """A record and its sketch. Its doubtful places are of these `kinds`, and each kind looks the same."""
    features = torch.eye(16)[list(kinds * 2)[:2]].half()
    sketch = Sketch(torch.zeros(48).half(), dict.fromkeys(tags, Doubts(features, doubt)))
    return (Done if done else Painted)("", tags), sketch


def chosen(images, count):
    return [index for index, _ in images_to_label(*zip(*images, strict=True), count)]


def test_each_common_kind_comes_before_a_doubtful_outlier():
    images = [image(0, doubt=1)] + [image(1)] * 10 + [image(2)] * 5 + [image(3)] * 4
    kinds = [int(images[index][1].doubts[0].features[0].argmax()) for index in chosen(images, 3)]
    assert kinds == [1, 2, 3]


def test_a_rare_class_comes_before_a_second_image_of_a_common_one():
    images = [image(1)] * 20 + [image(2)] * 20 + [image(3, tags=())] * 60 + [image(1, tags=(1,), doubt=0)]
    assert {images[index][0].tags for index in chosen(images, 2)} == {(0,), (1,)}


def test_doubt_and_variety_decide_between_equals():
    assert chosen([image(1)] * 5 + [image(2, doubt=0.3)] * 5, 1)[0] >= 5
    assert chosen([image(1)] * 5 + [image(2)] * 5 + [image(1, 2)], 1) == [10]


def test_a_sample_stands_for_a_large_class_and_all_for_a_small_one(monkeypatch):
    monkeypatch.setattr(ranking, "_MEMBERS", 5)
    records = [Painted("", (0,))] * 50 + [Painted("", (0, 1))] * 3 + [Done("", (0,)), Painted("", ())]
    found = ranking.candidates(records, 2)
    assert Counter(label for labels in found.values() for label in labels) == {0: 5 + 1, 1: 3}
    assert found[53] == [0] and len(ranking.candidates(records, 99)) == 54


def test_a_set_with_no_tags_still_gets_its_list():
    assert chosen([image(1, tags=())] * 3, 2) == [0, 1]


def test_labelled_images_and_their_kind_are_passed_over():
    images = [image(1, done=True)] + [image(1)] * 9 + [image(2)] * 2
    picks = chosen(images, 99)
    assert picks[0] >= 10 and sorted(picks) == list(range(1, 12))


def pooled_sketches(pooled):
    return [Sketch(row.half(), {}) for row in pooled]


@pytest.mark.parametrize("channels", [6, 60])
def test_the_probe_never_sees_the_image_itself(channels):
    generator = torch.Generator().manual_seed(0)
    pooled = torch.randn(20, channels, generator=generator).half()
    tags = torch.rand(20, 2, generator=generator) > 0.5
    before = ranking._left_out_scores(pooled_sketches(pooled), tags, CPU)
    tags[3] = ~tags[3]
    after = ranking._left_out_scores(pooled_sketches(pooled), tags, CPU)
    torch.testing.assert_close(after[:, 3], before[:, 3])
    assert not torch.allclose(after, before, atol=0.02)


@pytest.mark.parametrize("rows_at_once", [8192, 64])
def test_flipped_tags_are_the_least_expected(rows_at_once, monkeypatch):
    monkeypatch.setattr(ranking, "_ROWS_AT_ONCE", rows_at_once)
    generator = torch.Generator().manual_seed(0)
    tags = torch.rand(200, 4, generator=generator) > 0.7
    pooled = tags.float() @ torch.randn(4, 48, generator=generator) + torch.randn(
        200, 48, generator=generator
    )
    tags[range(10), [0, 1, 2, 3, 0] * 2] ^= True
    errors = (expected_tags(pooled_sketches(pooled), tags, CPU).sigmoid() - tags.float()).abs().amax(dim=1)
    assert set(range(10)) <= set(errors.topk(20).indices.tolist())
