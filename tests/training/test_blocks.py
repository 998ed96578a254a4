"""A set that outgrows the cache trains block by block."""

import dataclasses
import os
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from tests.training.fits import TINY_VIT, assert_same_weights, fit, on_ranks, segmenter, shapes, trainer
from wsseg.training import datamodule, memory
from wsseg.training.order import Blocks
from wsseg.training.preparer import BatchPreparer

IMAGES, STEPS = 20, 20
CANVAS, TOKENS = 3 * 28**2, 4 * 32 * 4  # the bytes of one image
FROZEN = {"name": "dinov2", "mask_start": 0.0, "switch_start": None}


def blocks_of(size, count, steps, batch_size, **changes):
    settings = {"repeats": np.ones(count, int), "labelled": np.arange(0), "labelled_share": 0.125, "seed": 0}
    return Blocks(size=size, steps=steps, batch_size=batch_size, **settings | changes)


@settings(max_examples=50)
@given(
    size=st.integers(4, 60),
    num_images=st.integers(61, 200),
    num_labelled=st.integers(0, 25),
    epochs=st.integers(3, 20),
    batch_size=st.integers(1, 10),
    per_step=st.integers(1, 2),
    ranks=st.integers(1, 4),
)
@pytest.mark.slow
def test_blocks_fit_and_show_every_image(size, num_images, num_labelled, epochs, batch_size, per_step, ranks):
    steps = epochs * num_images // (batch_size * per_step)
    first = blocks_of(
        size,
        num_images,
        steps,
        batch_size,
        labelled=np.arange(num_labelled),
        batches_per_step=per_step,
        ranks=ranks,
    )
    assume(batch_size >= ranks and first.pays_off)
    views = [dataclasses.replace(first, rank=rank) for rank in range(ranks)]
    are_few = 0 < num_labelled < num_images / 8 and batch_size > 1

    seen = set()
    for position in range(steps * per_step):
        parts = [view.images_at(position) for view in views]
        assert [len(part) for part in parts] == [len(range(rank, batch_size, ranks)) for rank in range(ranks)]
        for view, part in zip(views, parts, strict=True):
            assert set(part) <= set(view.held(view.block_at(position // per_step)))
            seen.update(part)
        assert not are_few or parts[0][0] < num_labelled
    assert len(seen) == num_images

    sweep = [view.held(block) for view in views for block in range(first._per_sweep)]
    assert max(map(len, sweep)) <= size
    assert (np.bincount(np.concatenate(sweep))[num_labelled * are_few :] == 1).all()


def test_repeats_keep_to_their_block():
    repeats = np.tile([1, 3], 20)
    blocks = blocks_of(20, 40, 80, 4, repeats=repeats)

    shown = [blocks.images_at(position) for position in range(80)]

    assert all(set(images) <= set(blocks.held(blocks.block_at(step))) for step, images in enumerate(shown))
    assert np.mean(repeats[shown] == 3) == pytest.approx(0.75, abs=0.03)


def test_the_defaults_encode_each_of_120_000_images_once():
    blocks = blocks_of(7_000, 120_000, 40_000, 16)

    assert blocks.pays_off and sum(len(blocks.held(block)) for block in range(blocks.num_blocks)) == 120_000


def limit_cache(patch, images, bytes_per_image=CANVAS + TOKENS):
    patch.setattr(memory, "spare_bytes", lambda *_: images * bytes_per_image)


def frozen_vit(classes, **method):
    return segmenter(classes, "dinov2_small", model=TINY_VIT, crop_size=28, method=FROZEN | method)


def small_set(**changes):
    return shapes(num_train=IMAGES, batch_size=2, **changes)


def count_encodings(patch):
    encoded, encode = Counter(), BatchPreparer._tokens

    def counted(preparer, batch):
        encoded.update(batch["index"].tolist())
        return encode(preparer, batch)

    patch.setattr(BatchPreparer, "_tokens", counted)
    return encoded


class Log(LambdaCallback):
    """The images of each step, and the most bytes that the tables held."""

    def __init__(self):
        super().__init__(on_train_batch_end=self.look)
        self.order, self.most_bytes = [], 0

    def look(self, _trainer, module, _outputs, batch, _number):
        self.order.append(batch["index"].tolist())
        tables = module._pipeline.preparer.cache._tables
        self.most_bytes = max(self.most_bytes, sum(tables[name].nbytes for name in tables if name != "sizes"))


def test_each_image_is_encoded_once_within_the_limit_and_by_the_same_workers(monkeypatch, capsys):
    limit_cache(monkeypatch, 8)
    data, log, encoded, workers = small_set(num_workers=1), Log(), count_encodings(monkeypatch), []
    fork = os.fork
    monkeypatch.setattr(os, "fork", lambda: workers.append(fork()) or workers[-1])

    fit(frozen_vit(data.classes), data, max_steps=STEPS, callbacks=[log])

    assert encoded == Counter(range(IMAGES)) and set(np.concatenate(log.order)) == set(encoded)
    assert log.most_bytes == 8 * (CANVAS + TOKENS)
    assert len(workers) == 1 and not os.path.exists(f"/proc/{workers[0]}")
    assert "3 blocks of up to 8 images" in capsys.readouterr().out


@pytest.mark.slow
def test_a_block_holds_the_values_that_a_step_would_make(monkeypatch):
    """Canvases, tokens, seeds and labels, with mirror images, and with labels made anew within a block."""
    monkeypatch.setattr("wsseg.training.datamodule.images_that_fit", lambda *_: 8)
    checked, inputs = Counter(), BatchPreparer.inputs

    def compared(preparer, *batch):
        found = inputs(preparer, *batch)
        with monkeypatch.context() as patch:
            checked.update(found.keys() & preparer.cache._tables.keys())
            patch.setattr(preparer.cache, "_tables", {})
            for name, expected in inputs(preparer, *batch).items():
                torch.testing.assert_close(
                    found[name], expected, rtol=0, atol=1 if name == "labels" else 0.01
                )
        return found

    monkeypatch.setattr(BatchPreparer, "inputs", compared)
    data = small_set()
    module = frozen_vit(data.classes, seeds="ensemble", teach_start=0.5, teach_rounds=2, mirror_below=99)
    fit(module, data, max_steps=STEPS)

    assert checked == {"image": 20, "sizes": 20, "features": 10, "seeds": 10, "labels": 10}


@pytest.mark.slow
def test_resume_is_exact_though_the_free_memory_has_changed(monkeypatch):
    def train(room, path=None, callbacks=()):
        monkeypatch.setattr("wsseg.training.datamodule.images_that_fit", lambda *_: room)
        data = small_set()
        module = frozen_vit(data.classes, teach_start=0.8)
        trainer(max_steps=STEPS, limit_val_batches=0, callbacks=callbacks).fit(module, data, ckpt_path=path)
        return module

    whole = train(10, callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=9, save_top_k=-1)])

    assert_same_weights(whole, train(IMAGES, "step=9.ckpt"))
    assert_same_weights(whole, train(9, "step=18.ckpt"))
    with pytest.warns(UserWarning, match="began with blocks of 10 images, but the cache now has room for 3"):
        train(3, "step=18.ckpt")


def test_a_run_that_began_without_blocks_keeps_its_order(monkeypatch):
    data, first, second = small_set(), Log(), Log()
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=16)
    fit(frozen_vit(data.classes), data, max_steps=STEPS, callbacks=[first, saver])
    limit_cache(monkeypatch, 8)

    again = trainer(max_steps=STEPS, limit_val_batches=0, callbacks=[second])
    again.fit(frozen_vit(data.classes), small_set(), ckpt_path="step=16.ckpt")

    assert second.order == first.order[16:]


def stop_at(step, trainer, *_):
    trainer.should_stop = trainer.global_step == step


def test_a_step_whose_block_was_given_up_reads_its_own_images(monkeypatch):
    limit_cache(monkeypatch, 8)
    modules = []

    # The second block begins with the eighth step. A request before that step cuts its filling short.
    for hook, step in (("on_train_batch_start", 7), ("on_train_batch_end", 8)):
        data, stopper = small_set(), LambdaCallback(**{hook: partial(stop_at, step)})
        modules.append(frozen_vit(data.classes))
        assert fit(modules[-1], data, max_steps=STEPS, callbacks=[stopper]).global_step == 8

    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=1e-4)


def train_on_a_rank(rank):
    found = {}
    # Only the second rank is short of memory.
    for name, room, kept in (
        ("blocks", 99 if rank == 0 else 5, "auto"),
        ("fits", 99, "auto"),
        ("large", 99, "auto"),
        ("none", 0, False),
    ):
        with pytest.MonkeyPatch.context() as patch:
            limit_cache(patch, room)
            if name == "large":
                patch.setattr(datamodule, "_MOST_BYTES_ON_EVERY_RANK", 0)
            data, log, encoded = small_set(cache=kept), Log(), count_encodings(patch)
            module = frozen_vit(data.classes)
            fit(module, data, max_steps=STEPS, devices=2, strategy="ddp", callbacks=[log])
        found[name] = encoded, log.order, log.most_bytes, dict(module.named_parameters())
    return found


@pytest.mark.slow
def test_two_ranks_each_encode_their_own_part():
    first, second = on_ranks(train_on_a_rank)

    for name in ("blocks", "large"):
        assert first[name][0] + second[name][0] == Counter(range(IMAGES))
        assert len(first[name][0]) == IMAGES // 2
    for name in ("blocks", "fits", "large"):
        torch.testing.assert_close(first[name][3], second[name][3], rtol=0, atol=0)
    for rank in (first, second):
        encoded, order, most_bytes, _ = rank["blocks"]
        assert set(np.concatenate(order)) == set(encoded) and most_bytes == 5 * (CANVAS + TOKENS)
        assert rank["large"][2] == IMAGES // 2 * (CANVAS + TOKENS)
        assert rank["fits"][1] == rank["none"][1]
        torch.testing.assert_close(rank["fits"][3], rank["none"][3], rtol=0, atol=1e-5)


def test_batches_stay_in_their_block_when_an_epoch_cuts_a_step_short(monkeypatch):
    limit_cache(monkeypatch, 16)
    data, held = small_set(), []

    def look(trainer, _module, batch, _number):
        order = data.loader.order
        held.append(np.isin(batch["index"], order.held(order.block_at(trainer.global_step))).all())

    short = {"accumulate_grad_batches": 2, "limit_train_batches": 3, "max_steps": 10}
    fit(frozen_vit(data.classes), data, callbacks=[LambdaCallback(on_train_batch_start=look)], **short)

    assert held == [True] * 15
