from collections import Counter
from dataclasses import dataclass

import torch

from tests.inference.painted import Painted
from wsseg.evaluation import ranking
from wsseg.evaluation.ranking import images_to_label
from wsseg.evaluation.survey import Doubts, Sketch


@dataclass(frozen=True)
class Done(Painted):
    has_labels = True


def image(*kinds, tags=(0,), doubt=0.1, done=False):
    """A record and its sketch. Its doubtful places are of these `kinds`, and each kind looks the same."""
    features = torch.eye(16)[list(kinds * 2)[:2]].half()
    sketch = Sketch(torch.zeros(48).half(), dict.fromkeys(tags, Doubts(features, doubt)))
    return (Done if done else Painted)("", tags), sketch


def chosen(images, count):
    records, sketches = zip(*images, strict=True)
    return [index for index, _ in images_to_label(sketches, [one.has_labels for one in records], count)]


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
