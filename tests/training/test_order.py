"""The order of the images, and the loader that follows it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback

from tests.training.fits import fit, segmenter, shapes, trainer
from wsseg.data import FileRecord
from wsseg.training.order import Blocks, Order, repeats_of_rare_tags


def order_of(count, batch_size, **changes):
    settings = {"repeats": np.ones(count, int), "labelled": np.arange(0), "seed": 0, "steps": 100}
    return Order(batch_size=batch_size, **settings | changes)


@given(st.integers(0, 2**63 - 1), st.integers(1, 9), st.integers(1, 9))
def test_batches_chain_whole_shuffles_even_with_fewer_images_than_a_batch(seed, batch_size, count):
    batches = [order_of(count, batch_size, seed=seed).images_at(position) for position in range(count)]

    assert all(len(batch) == batch_size for batch in batches)
    assert (np.sort(np.concatenate(batches).reshape(batch_size, count)) == np.arange(count)).all()


@pytest.mark.parametrize("make", [Order.images_at, Order.draws_at])
def test_order_and_draws_follow_the_seed_and_the_position_and_ranks_share_them_out(make):
    outcomes = [
        make(order_of(50, 50, seed=seed), position).tobytes() for seed in (0, 1) for position in (0, 1)
    ]

    assert len(set(outcomes)) == 4
    for rank in range(3):
        assert np.array_equal(make(order_of(7, 5, rank=rank, ranks=3), 2), make(order_of(7, 5), 2)[rank::3])


def test_labelled_images_get_their_share_of_each_batch_once_their_loss_counts():
    order = order_of(400, 8, labelled=np.arange(3), labelled_share=0.25, labelled_from=50)

    is_labelled = np.array([order.images_at(position) for position in range(100)]) < 3

    assert is_labelled[:50].sum() == 3 and is_labelled[50:, :2].all()


@pytest.mark.parametrize(
    ("counts", "expected"), [((0, 40, 1), (1, 1)), ((40, 40, 4), (1, 5)), ((400, 40, 1), (5, 12))]
)
def test_tags_are_repeated_as_far_as_untagged_images_outnumber_them(counts, expected):
    tags = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]], dtype=bool).repeat(counts, axis=0)

    assert np.array_equal(repeats_of_rare_tags(tags, 0.7, 12), np.repeat((1, *expected), counts))


def test_blocks_go_on_where_a_whole_one_is_left_out():
    blocks = Blocks(repeats=np.ones(8, int), labelled=np.arange(0), batch_size=2, seed=0, steps=8, size=4)
    first, second = blocks.held(0), blocks.held(1)
    blocks.leave_out([*first, second[0]])

    assert set(blocks.images_at(0)) <= set(first)
    assert {image for step in range(4, 8) for image in blocks.images_at(step)} == set(second[1:])


def test_a_batch_holds_its_images_tags():
    data, batches = shapes(cache=False), []
    watch = LambdaCallback(on_train_batch_start=lambda _trainer, _module, batch, _: batches.append(batch))

    fit(segmenter(data.classes), data, max_steps=1, callbacks=[watch])

    [batch] = batches
    assert batch["image"].shape == (4, 3, 32, 32) and batch["image"].dtype == torch.uint8
    for index, tags in zip(batch["index"], batch["tags"], strict=True):
        assert tuple(tags.nonzero().flatten().tolist()) == data.train_records[index].tags


def test_an_image_that_breaks_in_a_worker_is_named(tmp_path, monkeypatch):
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    data = shapes(num_workers=1)
    facts = data.facts()
    monkeypatch.setattr(data, "facts", lambda: facts)
    data.train_records = [FileRecord("broken.jpg", (0,), tmp_path / "broken.jpg")]

    with pytest.raises(ValueError, match=r"broken\.jpg") as caught:
        fit(segmenter(data.classes), data)
    assert "Traceback" not in str(caught.value)


def test_outside_a_trainer_the_loaders_are_plain_ones_that_train_and_validate():
    data = shapes(crop_size=24)

    batch = next(iter(data.train_dataloader()))
    fitted = trainer(max_epochs=1)
    fitted.fit(segmenter(data.classes), data.train_dataloader(), data.val_dataloader())

    assert batch["image"].shape == (4, 3, 24, 24) and batch["image"].max() <= 1
    assert fitted.global_step == 3 and "val/miou" in fitted.callback_metrics
