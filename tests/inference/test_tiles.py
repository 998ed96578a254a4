import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.inference.networks import CLASSES, blocks, clouds, colour_predictor
from wsseg.inference import batches, tiles


def mosaic(height, width, corner):
    photo = torch.full((3, height, width), 100, dtype=torch.uint8)
    truth = np.zeros((height, width), bool)
    truth[corner[0] : corner[0] + 30, corner[1] : corner[1] + 30] = True
    photo[:, truth] = torch.tensor([[230], [25], [25]], dtype=torch.uint8)
    return photo, truth


@pytest.mark.slow
def test_a_small_defect_in_a_mosaic_needs_tiles_and_says_so():
    photo, truth = mosaic(3000, 4000, (1490, 1985))
    whole = colour_predictor(size=128, min_region=0.001)
    whole.image_side = 400
    with pytest.warns(UserWarning, match="far larger than those trained on.*tile=400") as caught:
        assert not whole.predict(photo).mask.any() and whole.predict(photo).tags["red"] < 0.5
    assert len(caught) == 1

    prediction = whole.with_settings(tile=400).predict(photo)
    found = prediction.mask == 1
    assert (found & truth).sum() / (found | truth).sum() > 0.75
    assert prediction.tags["red"] > 0.95 and prediction.tags["green"] < 0.1
    [box] = prediction.boxes
    np.testing.assert_allclose(box[2:], (1985, 1490, 2015, 1520), atol=4)


def blend(image, tile, see, window_values):
    tiling = tiles.Tiling(image.shape[1:], tile, window_values, torch.device("cpu"))
    return tiling.blend(see(tiling.cut(image)))


def assemble(pieces, shape):
    planes, visits = torch.zeros(3, *shape), torch.zeros(shape)
    for piece in pieces:
        planes[:, piece.rows, piece.columns] = piece.maps
        visits[piece.rows, piece.columns] += 1
    assert (visits == 1).all()
    return planes, piece.evidence


@given(st.integers(1, 90), st.integers(1, 150), st.integers(16, 40), st.sampled_from([300, 2**23]))
def test_windows_that_agree_blend_into_the_image_in_any_stripes_and_strips(height, width, tile, strip):
    def stream(windows):
        return ((window / 255, window.amax(dim=(1, 2)).numpy() / 255) for window in windows)

    photo = clouds(height, width)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "STRIP_VALUES", strip)
        pieces = list(blend(photo, tile, stream, 2**26))
    planes, tags = assemble(pieces, (height, width))
    torch.testing.assert_close(planes, photo / 255)
    np.testing.assert_allclose(tags, photo.numpy().max(axis=(1, 2)) / 255)


def test_windows_that_disagree_leave_no_seam():
    def stream(windows):
        return ((torch.full((3, 8, 8), number % 2 * 1.0), np.zeros(3)) for number, _ in enumerate(windows))

    planes, _ = assemble(blend(clouds(500, 500), 200, stream, 1), (500, 500))
    assert planes.min() == 0 and planes.max() > 0.999
    assert max(planes.diff(dim=axis).abs().max() for axis in (1, 2)) < 0.025  # over 50 pixels of overlap


def test_no_piece_and_no_row_of_windows_grows_with_the_image():
    def stream(windows):
        return ((torch.zeros(200, 2, 2), np.zeros(200)) for _ in windows)

    pieces = list(blend(torch.zeros((), dtype=torch.uint8).expand(3, 128, 1000), 128, stream, 2**24))
    assert max(piece.maps.numel() for piece in pieces) <= tiles.STRIP_VALUES
    assert max(piece.maps.shape[2] for piece in pieces) <= 4 * 128


def test_windows_share_batches_across_images(monkeypatch):
    images = [clouds(30, 40 + seed, seed) for seed in range(8)]
    predictor = colour_predictor(size=32, tile=30, refine=True, refine_iterations=1)
    expected = [predictor.predict(image).mask for image in images]
    monkeypatch.setattr(batches, "_batch_pixels", lambda device: 8 * 32 * 32)
    predictor.network.seen.clear()
    assert all(map(np.array_equal, (result.mask for result in predictor.segment(images)), expected))
    assert predictor.network.seen == [(8, 3, 32, 32)] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_way_in_gives_the_tiled_mask(device):
    photo, truth = blocks(200, 330)
    predictor = colour_predictor(size=64, tile=80, refine=True, refine_iterations=1, flip=True)
    predictor.network.to(device)
    prediction, small = predictor.predict_many([photo, photo[:, :40, :60]])
    assert (prediction.mask == truth).mean() > 0.99 and small.mask.shape == (40, 60)
    [scored, _] = predictor.segment([photo, photo], maps=True)
    best, winner = scored.maps.cpu().max(dim=0)
    assert np.array_equal(scored.mask, prediction.mask) and np.array_equal(
        (winner + 1) * (best > 0.5), scored.mask
    )
    planes = prediction.probabilities
    assert planes.shape == (len(CLASSES), 200, 330)
    assert np.array_equal((planes.argmax(0) + 1) * (planes.max(0) > 0.5), prediction.mask)
