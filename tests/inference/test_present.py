"""`present` is one answer, in the mask, the prediction and the tables."""

import numpy as np
import pytest

from tests.inference.networks import blocks, colour_predictor

ALWAYS, NEVER = [0.0, 0.0, 0.0, 9.0], [0.0, 0.0, 0.0, -9.0]
IMAGE, TRUTH = blocks(64, 96)  # red and blue
ways = pytest.mark.parametrize("settings", [{}, {"tile": 48}], ids=["whole", "tiled"])


def with_rules(*rules, **settings):
    return colour_predictor(**settings).with_presence({"rules": list(rules), "fitted_on": ""})


@ways
def test_with_no_rule_a_class_is_present_where_the_final_mask_holds_it(settings):
    prediction = colour_predictor(**settings).predict(IMAGE)
    assert prediction.present == {"red": True, "green": False, "blue": True}
    assert prediction.area_share == pytest.approx({"red": 9 / 64, "green": 0, "blue": 4 / 64}, abs=0.01)
    between = 600 / (48 * 48 if settings else 64 * 96)
    assert list(colour_predictor(min_region=between, **settings).predict(IMAGE).present.values()) == [1, 0, 0]


@ways
def test_a_rule_decides_and_an_absent_class_leaves_the_mask(settings):
    prediction = with_rules(None, ALWAYS, NEVER, **settings).predict(IMAGE)
    assert prediction.present == {"red": True, "green": True, "blue": False}
    assert set(prediction.mask.flat) == {0, 1} and [box.label for box in prediction.boxes] == ["red"]
    assert not prediction.probabilities[2].any()


@ways
def test_with_no_background_an_absent_class_gives_way_to_the_others(settings):
    prediction = with_rules(ALWAYS, ALWAYS, NEVER, background=False, **settings).predict(IMAGE)
    assert set(prediction.mask.flat) <= {1, 2} and not prediction.present["blue"]
    filled = with_rules(NEVER, NEVER, NEVER, background=False, **settings).predict(IMAGE)
    assert filled.mask.all() and sum(filled.present.values()) >= 1


def test_the_cost_of_a_miss_moves_the_answer_and_a_tag_limit_replaces_the_rules():
    unsure = with_rules(None, None, [0.0, 0.0, 0.0, -1.0])
    assert not unsure.predict(IMAGE).present["blue"]
    for change in ({"miss_cost": 3}, {"min_tag_probability": 0}):
        assert (unsure.with_settings(**change).predict(IMAGE).mask == TRUTH).mean() > 0.97


@ways
@pytest.mark.parametrize("background", [True, False])
def test_true_tags_overrule_everything_else(settings, background):
    predictor = with_rules(ALWAYS, NEVER, NEVER, background=background, **settings)
    prediction = predictor.predict(IMAGE, true_tags=["green", "blue"])
    assert prediction.present == {"red": False, "green": True, "blue": True}
    assert 1 not in prediction.mask and (prediction.mask[TRUTH == 3] == 3).mean() > 0.9
    untagged, blue = predictor.segment([IMAGE, IMAGE], [(), (2,)])
    assert not untagged.mask.any() and not untagged.present.any() and np.array_equal(blue.present, [0, 0, 1])
    with pytest.raises(ValueError, match="no class 'bleu'. Did you mean 'blue'"):
        predictor.predict(IMAGE, true_tags="bleu")
