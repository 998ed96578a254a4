import dataclasses
import json

import numpy as np
import pytest

from wsseg.config.inference import InferenceSettings


def test_values_become_plain_and_come_back_equal():
    settings = InferenceSettings(np.int64(448), scales=[1, np.float32(1.5)], threshold=np.float64(0.4))
    stored = json.loads(json.dumps(settings.as_dict()))
    assert InferenceSettings.from_dict(stored) == settings
    assert settings.scales == (1.0, 1.5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.size = 1


def test_none_keeps_a_value_and_false_or_zero_replaces_it():
    settings = InferenceSettings(64, scales=(1, 2), flip=True, refine=True, min_tag_probability=0.3)
    changed = settings.updated({"flip": None, "refine": False, "min_tag_probability": 0, "scales": 1})
    assert changed == InferenceSettings(64, flip=True, min_tag_probability=0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("size", value) for value in (0, 10**9, 1.5, True, "448", None)],
        *[("scales", value) for value in ([], [0], [float("nan")], [1] * 9, "1", [448])],
        ("flip", "false"),
        ("refine", 1),
        ("refine_iterations", 10**6),
        ("threshold", 50),
        ("min_tag_probability", float("nan")),
        ("scale", 1),
    ],
)
def test_a_bad_value_is_named(key, value):
    with pytest.raises(ValueError, match=key):
        InferenceSettings.from_dict({"size": 64, key: value})
