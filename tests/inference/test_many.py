import io
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.inference.networks import blocks, clouds, colour_predictor, to_pil
from wsseg.inference import batches


@pytest.fixture(params=["one by one", "batched"])
def predictor(request, monkeypatch):
    if request.param == "batched":
        monkeypatch.setattr(batches, "_batch_pixels", lambda device: 2**16)
        monkeypatch.setattr(batches, "_WAIT_IMAGES", 4)
    return colour_predictor(refine=True, refine_iterations=1)


def test_many_images_of_any_kind_come_back_in_order(predictor):
    images = [clouds(30 + 7 * seed, 50, seed) for seed in range(9)]
    for index in (0, 3, 4, 8):
        to_pil(images[index]).save(f"{index}.png")
        images[index] = Path(f"{index}.png")
    for image, found in zip(images, predictor.predict_many(iter(images)), strict=True):
        alone = predictor.predict(image)
        assert np.array_equal(found.mask, alone.mask) and found.tags == pytest.approx(alone.tags)


def test_an_endless_source_that_reuses_its_buffer_is_read_lazily(predictor):
    frame, taken = np.zeros((16, 16, 3), np.uint8), []

    def camera():
        for number in itertools.count():
            frame[:] = np.eye(3)[number % 3] * 255
            taken.append(number)
            yield frame

    predictions = predictor.predict_many(camera())
    assert not taken
    assert [found.mask[0, 0] for found in itertools.islice(predictions, 5)] == [1, 2, 3, 1, 2]
    assert len(taken) <= 10


def test_an_unreadable_image_raises_in_its_turn(predictor):
    predictions = predictor.predict_many([clouds(20, 20), "nowhere.jpg", clouds(20, 20)])
    assert next(predictions).mask.shape == (20, 20)
    with pytest.raises(FileNotFoundError, match="nowhere.jpg"):
        next(predictions)
    with pytest.raises(ValueError, match="list of paths"):
        next(predictor.predict_many("photos"))


def test_probabilities_have_the_masks_size_and_give_the_mask_whenever_they_are_asked_for(predictor):
    photos = [blocks(700, 90)[0], clouds(40, 50)]
    early, late = [], list(predictor.predict_many(photos))
    for prediction in predictor.predict_many(photos):
        passes = len(predictor.network.seen)
        early.append(prediction.probabilities)
        assert len(predictor.network.seen) == passes
    for planes, prediction in zip(early, late, strict=True):
        assert planes.shape == (3, *prediction.mask.shape) and planes.dtype == np.float32
        np.testing.assert_allclose(prediction.probabilities, planes, atol=1e-5)
        assert ((planes.argmax(0) + 1) * (planes.max(0) > 0.5) == prediction.mask).mean() > 0.9999


def test_the_overlay_paints_the_objects_and_a_pickle_leaves_the_model_behind():
    photo, _ = blocks(128, 192)
    prediction = colour_predictor().predict(photo)
    picture = np.asarray(prediction.overlay())
    assert picture.shape[1] == 192 and picture.shape[0] > 128
    assert (picture[0, 0] == 100).all() and picture[40, 60].tolist() != photo[:, 40, 60].tolist()
    assert np.array_equal(Image.open(io.BytesIO(prediction._repr_png_())), picture)  # for a notebook
    copied = pickle.loads(pickle.dumps(prediction))
    assert np.array_equal(copied.mask, prediction.mask) and copied.boxes == prediction.boxes
    with pytest.raises(ValueError, match="unpickled"):
        copied.overlay()
