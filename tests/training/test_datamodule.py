import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.training.fits import segmenter, shapes, trainer
from wsseg.data import open_dataset
from wsseg.data.records import FileRecord
from wsseg.training import workers
from wsseg.training.batches import (
    Batches,
    BatchesInOrder,
    augmentation_draws,
    image_order,
    repeats_of_rare_tags,
)
from wsseg.training.workers import load_batches


@pytest.fixture(scope="module")
def records():
    settings = {"name": "shapes", "size": 32, "num_train": 7, "num_val": 1, "num_classes": 3}
    return open_dataset(settings).split("train")


@given(st.integers(0, 2**63 - 1), st.integers(1, 9), st.integers(1, 9))
def test_batches_chain_whole_shuffles_even_with_fewer_photos_than_a_batch(seed, batch_size, num_photos):
    batches = [image_order(seed, position, batch_size, num_photos) for position in range(num_photos)]

    assert all(len(batch) == batch_size for batch in batches)
    epochs = np.concatenate(batches).reshape(batch_size, num_photos)
    assert (np.sort(epochs) == np.arange(num_photos)).all()


def test_order_and_draws_change_with_the_seed_and_the_position():
    for make in (
        lambda seed, at: image_order(seed, at, 50, 50),
        lambda seed, at: augmentation_draws(seed, at, 4),
    ):
        outcomes = [make(seed, position).tobytes() for seed in (0, 1) for position in (0, 1)]
        assert len(set(outcomes)) == 4
        assert make(0, 1).tobytes() == outcomes[1]


@pytest.mark.parametrize(
    ("counts", "expected"), [((0, 40, 1), (1, 1)), ((40, 40, 4), (1, 5)), ((400, 40, 1), (5, 12))]
)
def test_tags_are_repeated_as_far_as_untagged_images_outnumber_them(counts, expected):
    tags = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]], dtype=bool).repeat(counts, axis=0)

    assert np.array_equal(repeats_of_rare_tags(tags), np.repeat((1, *expected), counts))


def test_a_batch_holds_its_photos_tags(records):
    batch = Batches(records, 3, 16, 4, seed=0)[3]

    assert batch["image"].shape == (4, 3, 16, 16) and batch["image"].dtype == torch.uint8
    assert batch["sizes"].tolist() == [[16, 16]] * 4
    assert batch["draws"].shape == (4, 16) and 0 <= batch["draws"].min() < batch["draws"].max() < 1
    for index, tags in zip(batch["index"], batch["tags"], strict=True):
        assert tuple(tags.nonzero().flatten().tolist()) == records[index].tags


def test_ranks_share_the_batch_that_one_process_would_see(records):
    whole = Batches(records, 3, 16, 5, seed=0)[2]

    for rank in range(3):
        share = Batches(records, 3, 16, 5, seed=0, share=slice(rank, None, 3))[2]
        torch.testing.assert_close(
            share, {key: value[rank::3] for key, value in whole.items()}, rtol=0, atol=0
        )


def test_batches_in_order_hold_each_photo_once(records):
    batches = BatchesInOrder(records, 3, 16, 3, seed=0)

    loaded = load_batches(batches, range(len(batches)), num_workers=0, pin=False)

    assert [batch["index"].tolist() for batch in loaded] == [[0, 1, 2], [3, 4, 5], [6]]


def test_a_photo_that_breaks_in_a_worker_is_named_and_leaves_no_worker(tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"no photo")
    records = [FileRecord("broken.jpg", (0,), tmp_path / "broken.jpg")]
    others = set(multiprocessing.active_children())

    assert "image" not in Batches(records, 1, None, 2, seed=0)[0]
    with pytest.raises(ValueError, match=r"broken\.jpg") as caught:
        next(load_batches(Batches(records, 1, 16, 2, seed=0), [0], num_workers=1, pin=False))
    assert "Traceback" not in str(caught.value)
    assert set(multiprocessing.active_children()) <= others


def test_default_workers_fit_the_cores_and_the_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "available_cores", lambda: 16)
    monkeypatch.setattr(workers, "SHARED_MEMORY", tmp_path)
    gpu = torch.device("cuda")

    assert workers.default_workers(gpu, 1, batch_bytes=1) == 12
    assert workers.default_workers(gpu, 4, batch_bytes=1) == 3
    with pytest.warns(UserWarning, match="room for 0 of 12 data workers"):
        assert workers.default_workers(gpu, 1, batch_bytes=2**60) == 0


def test_outside_a_trainer_the_loaders_are_plain_ones_that_train_and_validate():
    data = shapes(crop_size=24)

    batch = next(iter(data.train_dataloader()))
    fitted = trainer(max_epochs=1)
    fitted.fit(segmenter(data.classes), data.train_dataloader(), data.val_dataloader())

    assert batch["image"].shape == (4, 3, 24, 24) and batch["image"].max() <= 1
    assert fitted.global_step == 3 and "val/miou" in fitted.callback_metrics
