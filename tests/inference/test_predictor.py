import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.inference.networks import (
    CLASSES,
    DINOV2,
    RESNET,
    blocks,
    clouds,
    colour_predictor,
    maps_of,
    to_pil,
    trained_network,
)
from wsseg.config.inference import InferenceSettings
from wsseg.inference import batches
from wsseg.inference.evaluating import depthwise_without_cudnn
from wsseg.inference.images import Input
from wsseg.inference.predictor import Predictor
from wsseg.ops import refine_masks

EVERYTHING = {"scales": (0.75, 1, 1.5), "flip": True, "refine": True, "refine_iterations": 2}


def test_importing_the_package_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, wsseg; sys.exit('torch' in sys.modules)"], check=True)


@pytest.mark.parametrize("settings", [{}, {"flip": True}, {"scales": (0.5, 1, 2)}, EVERYTHING])
def test_mask_tags_and_boxes_lie_where_the_objects_are(settings):
    photo, truth = blocks(128, 192)
    prediction = colour_predictor(size=192, **settings).predict(photo)
    assert prediction.mask.dtype == np.uint8
    assert (prediction.mask == truth).mean() > 0.97
    assert list(prediction.tags)[-1] == "green"
    assert prediction.tags["green"] < 0.1 and min(prediction.tags["red"], prediction.tags["blue"]) > 0.9
    assert [box.label for box in prediction.boxes] == ["red", "blue"]
    corners = [box[2:] for box in prediction.boxes]
    np.testing.assert_allclose(corners, [(24, 16, 96, 64), (120, 80, 168, 112)], atol=2)


def test_every_kind_of_image_gives_the_same_prediction():
    photo = clouds(50, 70)
    array = photo.permute(1, 2, 0).numpy()
    to_pil(photo).save("photo.png")
    predictor = colour_predictor()
    expected = predictor.predict(photo)
    assert expected.boxes
    for image in (
        "photo.png",
        Path("photo.png"),
        Image.open("photo.png"),
        array,
        array / 255,
        array[:, :, ::-1].copy()[:, :, ::-1],
        np.dstack([array, np.full((50, 70), 255, np.uint8)]),
        photo.numpy(),
        (photo / 255).requires_grad_(),
        photo.permute(1, 2, 0),
    ):
        found = predictor.predict(image)
        assert np.array_equal(found.mask, expected.mask)
        assert (found.tags, found.boxes) == (expected.tags, expected.boxes)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.zeros(2, 3, 8, 8), "one image"),
        (np.zeros((0, 8, 3), np.uint8), "one image"),
        (np.zeros((8, 8, 7), np.uint8), "channels"),
        (np.zeros((8, 8, 3), np.int64), "uint8"),
        (np.full((8, 8, 3), 255.0), "from 0 to 1"),
        (torch.full((3, 8, 8), -2.1), "normalisation"),
        (torch.full((3, 8, 8), torch.nan), "from 0 to 1"),
        (["a.jpg"], "is a list"),
    ],
)
def test_a_wrong_image_is_explained(image, message):
    with pytest.raises(ValueError, match=message):
        colour_predictor().predict(image)


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_the_mask_fits_the_upright_photo(orientation):
    photo, truth = blocks(64, 96)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    to_pil(photo).rotate({3: 180, 6: 90, 8: 270}[orientation], expand=True).save("turned.jpg", exif=exif)
    for image in ("turned.jpg", Image.open("turned.jpg")):
        assert (colour_predictor().predict(image).mask == truth).mean() > 0.97


@pytest.mark.parametrize("spec", [RESNET, DINOV2], ids=["resnet", "dinov2"])
@pytest.mark.parametrize("shape", [(1, 1), (10, 200), (200, 10), (1, 700)])
def test_odd_shapes_get_a_mask_of_their_size(spec, shape):
    predictor = Predictor(trained_network(spec), CLASSES, InferenceSettings(64, **EVERYTHING))
    prediction = predictor.predict(clouds(*shape))
    assert prediction.mask.shape == shape
    assert all(0 <= probability <= 1 for probability in prediction.tags.values())


def test_threshold_and_tag_filter_remove_classes():
    photo, _ = blocks(64, 96)
    photo[2] = photo[2].clamp(max=170)  # a fainter blue
    assert set(colour_predictor().predict(photo).mask.flat) == {0, 1, 3}
    for settings in ({"threshold": 0.9}, {"min_tag_probability": 0.9}):
        assert set(colour_predictor(**settings).predict(photo).mask.flat) == {0, 1}
    nothing = colour_predictor(threshold=1, refine=True).predict(photo)
    assert not nothing.mask.any() and nothing.boxes == []


@pytest.mark.parametrize("settings", [{}, {"refine": True}, {"min_tag_probability": 1}])
def test_with_no_background_every_pixel_takes_a_class(settings):
    photo, truth = blocks(64, 96)
    photo[2] = photo[2].clamp(max=170)
    mask = colour_predictor(background=False, threshold=1, **settings).predict(photo.flip(0)).mask
    assert mask.all() and (mask[truth == 1] == 3).mean() > 0.95
    assert (mask == 3).all() == ("min_tag_probability" in settings)


def test_stretched_views_are_squares_and_the_mask_is_not():
    photo, truth = blocks(64, 200)
    predictor = colour_predictor(stretch=True, scales=(1, 2))
    assert (predictor.predict(photo).mask == truth).mean() > 0.97
    assert predictor.network.seen == [(1, 3, 96, 96), (1, 3, 192, 192)]


def test_refining_only_the_contenders_gives_the_mask_of_refining_all():
    photo, truth = blocks(64, 96)
    plain, refining = colour_predictor(size=28), colour_predictor(size=28, refine=True)
    [(maps, _)] = maps_of(plain, [photo])
    best, winner = refine_masks(photo[None] / 255, maps[None])[0].max(dim=0)
    expected = ((winner + 1) * (best > 0.5)).numpy()
    assert np.array_equal(refining.predict(photo).mask, expected)
    assert (expected == truth).mean() > (plain.predict(photo).mask == truth).mean()


@pytest.mark.parametrize("spec", [RESNET, DINOV2], ids=["resnet", "dinov2"])
def test_a_photos_maps_do_not_depend_on_its_company(spec):
    predictor = Predictor(trained_network(spec), CLASSES, InferenceSettings(64, **EVERYTHING))
    photos = [clouds(*shape, seed) for seed, shape in enumerate([(48, 64), (64, 40), (48, 64)])]
    for photo, (maps, tags) in zip(photos, maps_of(predictor, photos), strict=True):
        [(maps_alone, tags_alone)] = maps_of(predictor, [photo])
        assert torch.equal(maps, maps_alone) and torch.equal(tags, tags_alone)


def test_batches_as_on_a_gpu_keep_the_order_and_one_size_per_shape(monkeypatch):
    shapes = [(48, 64), (64, 48), (50, 66), (64, 64), (48, 64)] * 4
    photos = [clouds(*shape, seed) for seed, shape in enumerate(shapes)]
    expected = maps_of(colour_predictor(**EVERYTHING), photos)
    monkeypatch.setattr(batches, "_batch_pixels", lambda device: 2**21)
    monkeypatch.setattr(batches, "_WAIT_IMAGES", 17)
    predictor = colour_predictor(**EVERYTHING)
    torch.testing.assert_close(maps_of(predictor, photos), expected)
    assert {shape[0] for shape in predictor.network.seen} == {32}
    assert len(set(predictor.network.seen)) == 9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "settings", [{}, {**EVERYTHING, "min_tag_probability": 0.9}, {"refine": True, "background": False}]
)
def test_masks_that_come_in_any_order_are_those_of_each_photo(monkeypatch, device, settings):
    shapes = [(24, 32), (32, 24), (25, 33), (24, 32)] * 3
    photos = [Input(clouds(*shape, seed), shape) for seed, shape in enumerate(shapes)]
    photos[3] = photos[3]._replace(size=(47, 63))  # as a reduced JPEG
    photos[4].pixels.fill_(100)  # with no object
    predictor = colour_predictor(size=32, **settings)
    predictor.network.to(device)
    monkeypatch.setattr(batches, "_batch_pixels", lambda device: 2**13)
    expected = list(predictor.segment(photos, maps=True))
    found = list(predictor.segment(photos, ordered=False))
    numbers = [result.number for result in found]
    assert numbers != sorted(numbers) == [result.number for result in expected] == list(range(len(photos)))
    for result in found:
        other, objects = expected[result.number], result.mask > 0
        assert np.array_equal(result.mask, other.mask) and np.array_equal(result.present, other.present)
        assert np.array_equal(result.confidence[objects], other.confidence[objects])
        assert np.array_equal(result.tags, other.tags)


@pytest.mark.parametrize("settings", [EVERYTHING, {"min_tag_probability": 0.9, "background": False}])
def test_the_plain_pipeline_gives_the_predictors_masks(settings):
    predictor, images = colour_predictor(**settings), [clouds(50, 70, seed) for seed in range(3)]
    masks, *_ = predictor.pipeline(torch.stack(images) / 255)
    assert (masks.numpy() == np.stack([result.mask for result in predictor.segment(images)])).mean() > 0.9999


def test_a_full_batch_runs_at_once_and_a_rare_shape_waits_while_there_is_room(monkeypatch):
    def photos():
        for taken[0] in range(1, 41):
            size = (32, 24) if taken[0] == 1 else (24, 32)
            yield Input(clouds(*size), size)

    def came_after():
        return {result.number: taken[0] for result in predictor.drafts(photos(), ordered=False)}

    predictor, taken = colour_predictor(size=32), [0]
    monkeypatch.setattr(batches, "_batch_pixels", lambda device: 4 * 24 * 32)
    monkeypatch.setattr(batches, "_WAIT_BYTES", 5 * 3 * 24 * 32)
    assert (came_after()[1], came_after()[0]) == (5, 40)
    assert next(predictor.drafts(photos())) and taken[0] <= 5  # in order, all that came since is held
    monkeypatch.setattr(batches, "_WAIT_BYTES", 3 * 3 * 24 * 32)
    assert came_after()[0] == 3


def test_images_of_one_size_share_their_stacks_while_few_are_held(monkeypatch):
    def stacks():
        photos = (Input(clouds(*size), size) for size in [(24, 32), (25, 33), (26, 34), (27, 35)] * 4)
        batcher = batches.Batcher(colour_predictor(size=32).pipeline, torch.device("cpu"), ordered=False)
        return [seen.stack.numbers for seen in batcher.see(photos)]

    monkeypatch.setattr(batches, "_batch_pixels", lambda device: 4 * 24 * 32)
    assert stacks() == [list(range(first, 16, 4)) for first in range(4)]
    monkeypatch.setattr(batches, "_SORTED_IMAGES", 2)
    assert stacks() == [[number] for number in range(16)]


def test_a_network_in_training_is_neither_used_nor_left_in_another_mode():
    network = copy.deepcopy(trained_network(RESNET))
    predictor = Predictor(network, CLASSES, InferenceSettings(64))
    expected, weights = maps_of(predictor, [clouds(48, 64)]), copy.deepcopy(network.state_dict())
    network.train()
    next(network.children()).eval()
    modes = [module.training for module in network.modules()]
    with torch.autocast("cpu", torch.bfloat16):
        found = maps_of(predictor, [clouds(48, 64)])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)
    assert [module.training for module in network.modules()] == modes
    assert not found[0][0].requires_grad


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_a_large_photo_with_200_classes_comes_out_at_full_size_in_bounded_memory():
    def peak_megabytes():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    photo, truth = blocks(4000, 6000)
    predictor = colour_predictor([*CLASSES, *map(str, range(197))], size=192)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak from the present use
    before = peak_megabytes()
    prediction = predictor.predict(photo)
    assert peak_megabytes() - before < 1000  # full-size maps would take 19,200
    assert (prediction.mask == truth).mean() > 0.99
    assert [box.label for box in prediction.boxes] == ["red", "blue"]


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [RESNET, DINOV2], ids=["resnet", "dinov2"])
@pytest.mark.parametrize("stretch", [False, True])  # Squares take other attention kernels.
def test_the_gpu_agrees_with_the_cpu_and_ignores_a_photos_company(spec, stretch):
    settings = InferenceSettings(64, scales=(1, 1.5), flip=True, refine=True, stretch=stretch)
    on_cpu = Predictor(trained_network(spec), CLASSES, settings)
    on_gpu = Predictor(copy.deepcopy(on_cpu.network).cuda(), CLASSES, settings)
    photos = [clouds(*shape, seed) for seed, shape in enumerate([(48, 64), (64, 48), (48, 64), (48, 64)])]
    for photo, (maps, tags) in zip(photos, maps_of(on_gpu, photos), strict=True):
        assert maps.is_cuda and maps.dtype == tags.dtype == torch.float32
        [(with_others, _), _] = maps_of(on_gpu, [photo, photos[1]])
        assert torch.equal(maps, with_others)
        best, winner = maps.cpu().max(dim=0)
        mask = ((winner + 1) * (best > 0.5)).numpy()
        assert (mask == on_gpu.predict(photo.cuda()).mask).mean() > 0.99
        assert (mask == on_cpu.predict(photo).mask).mean() > 0.95


@pytest.mark.gpu
@pytest.mark.parametrize("size", [48, 192])  # the smaller is too steep a reduction for CUDA's resize
def test_the_gpu_takes_a_large_photo_in_strips(size):
    photo, truth = blocks(2000, 3000)
    predictor = colour_predictor(size=size, refine=True)
    predictor.network.cuda()
    assert (predictor.predict(photo).mask == truth).mean() > 0.95


def test_only_depthwise_layers_are_kept_from_cudnn_and_a_fault_gives_it_back():
    network = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3, groups=4), torch.nn.Conv2d(4, 4, 3, groups=2))
    enabled = []
    with depthwise_without_cudnn(network):
        for layer in network:
            layer.register_forward_pre_hook(lambda *_: enabled.append(torch.backends.cudnn.enabled))
        network(torch.zeros(1, 4, 8, 8))
        with pytest.raises(RuntimeError):
            network(torch.zeros(1, 3, 8, 8))
        assert torch.backends.cudnn.enabled
    network(torch.zeros(1, 4, 8, 8))
    assert enabled == [False, True, False, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [RESNET, DINOV2], ids=["resnet", "dinov2"])
def test_replayed_batches_give_the_masks_of_launched_ones(monkeypatch, spec):
    network = copy.deepcopy(trained_network(spec)).cuda()
    predictor = Predictor(network, CLASSES, InferenceSettings(64, scales=(1, 1.5), flip=True))
    photos = [clouds(*shape, seed) for seed, shape in enumerate([(48, 64), (64, 48)] * 12)]
    monkeypatch.setattr(batches, "_BATCH_VIEWS", 4)
    inputs = [Input(photo, photo.shape[1:]) for photo in photos]
    expected, calls = list(predictor.drafts(inputs)), []
    network.register_forward_hook(lambda *_: calls.append(None))
    for found, launched in zip(predictor.drafts(inputs, record=True), expected, strict=True):
        assert (found.mask == launched.mask).mean() > 0.999
        np.testing.assert_allclose(found.tags, launched.tags, atol=1e-3)
    assert len(calls) == 4 * 2  # of 24: for each shape, one batch and the recording
