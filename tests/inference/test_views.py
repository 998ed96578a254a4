import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.inference.networks import clouds, colour_predictor
from wsseg.inference import masks, views

sides = st.integers(1, 20_000)


@pytest.mark.parametrize(
    ("photo", "view"),
    [((375, 500), (336, 448)), ((500, 333), (448, 294)), ((1, 1), (448, 448)), ((50, 1000), (28, 448))],
)
def test_view_shapes_worked_by_hand(photo, view):
    assert views.view_shape(photo, 448, 14) == view


@given(sides, sides, st.sampled_from([14, 16, 32]))
def test_a_view_keeps_the_aspect_ratio_in_whole_multiples(height, width, multiple):
    view = views.view_shape((height, width), 448, multiple)
    assert all(side % multiple == 0 and side > 0 for side in view)
    assert max(view) == 448
    for side, original in zip(view, (height, width), strict=True):
        assert abs(side - 448 * original / max(height, width)) <= 448 / 24 + multiple


def test_common_photos_share_few_view_shapes():
    assert len({views.view_shape((height, 500), 448, 14) for height in range(250, 501)}) == 7


def test_maps_have_the_photos_size_up_to_a_cap():
    assert views.working_shape((375, 500), 448) == (375, 500)
    assert views.working_shape((3000, 4000), 448) == (480, 640)
    assert views.working_shape((3000, 4000), 1024) == (768, 1024)
    assert views.working_shape((1, 4000), 448) == (1, 640)


@pytest.mark.parametrize("shape", [(20, 30), (150, 40), (200, 300), (2, 3)])
def test_resizing_in_strips_equals_one_resize(monkeypatch, shape):
    photo = clouds(101, 157)
    expected = F.interpolate(photo[None] / 255, shape, mode="bilinear", antialias=True)[0]
    monkeypatch.setattr(views, "STRIP_VALUES", 3000)
    torch.testing.assert_close(views.resize_photo(photo, shape, torch.device("cpu")), expected)


@pytest.mark.parametrize("shape", [(23, 31), (97, 211), (1, 1), (23, 100)])
def test_labelling_in_strips_equals_one_resize(monkeypatch, shape):
    maps = torch.rand(6, 23, 31, generator=torch.Generator().manual_seed(0))
    maps[[0, 3]] *= 0.7
    values = torch.arange(249, 255, dtype=torch.uint8)
    best, winner = F.interpolate(maps[None], shape, mode="bilinear")[0].max(dim=0)
    monkeypatch.setattr(masks, "STRIP_VALUES", 1000)
    mask, confidence = masks.label_pixels(colour_predictor(threshold=0.7).pipeline, maps, values, shape)
    assert torch.equal(mask.long(), (winner + 249) * (best > 0.7))
    assert ((confidence / 255 - best)[mask > 0].abs() < 0.003).all()
