"""The train command on a GPU: no waiting for it, equal bits on request, and checkpoints that travel."""

import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.utilities import device_parser

from tests.run.runs import (
    ALL_PHASES,
    STEPS,
    STUDENT,
    TINY_VIT,
    assert_same_training,
    checkpoint,
    history,
    read_json,
    sabotaged,
    signal_self,
    train,
    write_masks,
)
from tests.training import fits
from wsseg.cli import evaluate
from wsseg.cli.train import main
from wsseg.nn import InPlaceABNSync, convert_sync_abn
from wsseg.training import datamodule
from wsseg.training.cache import FeatureCache
from wsseg.training.preparer import BatchPreparer
from wsseg.training.run import hardware
from wsseg.training.run import ranks as run_module
from wsseg.training.run.callbacks import FiniteGuard
from wsseg.training.run.ranks import run_on_local_ranks

pytestmark = pytest.mark.gpu

GPU = ["trainer.accelerator=gpu", "ops=cuda"]
VARIANTS = {
    "cam": [],
    "cpg": ["method.seeds=cpg"],
    "margin-topk": ["method.tag_loss=margin", "model.pooling=topk"],
    "vit": [*TINY_VIT, "method=dinov2"],
    "ensemble": [*TINY_VIT, "method=ensemble"],
    "student": STUDENT,
    "student-masks": [*STUDENT, "data.train_masks=masks"],
    "tile": ["data.tile=24"],
}


@pytest.fixture(autouse=True)
def masks(working_folder):
    write_masks()


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "teacher", *GPU)


@pytest.fixture
def watched_steps(monkeypatch, options):
    """Makes a wait for the GPU an error before the last step, except in setting up, filling or fitting."""
    steps, keep_loss = [], FiniteGuard.on_train_batch_end

    def end_step(guard, trainer, *rest):
        keep_loss(guard, trainer, *rest)
        if torch.cuda.get_sync_debug_mode():
            steps.append(trainer.global_step)
        if trainer.global_step == trainer.max_steps - 1:  # The last is logged and saved.
            torch.cuda.set_sync_debug_mode("default")

    def unwatched(function):
        def call(*arguments, **keywords):
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("default")
            result = function(*arguments, **keywords)
            torch.cuda.set_sync_debug_mode(mode)
            return result

        return call

    monkeypatch.setattr(FiniteGuard, "on_train_start", lambda *_: torch.cuda.set_sync_debug_mode("error"))
    monkeypatch.setattr(FiniteGuard, "on_train_batch_end", end_step)
    monkeypatch.setattr(BatchPreparer, "__init__", unwatched(BatchPreparer.__init__))
    monkeypatch.setattr(FeatureCache, "hold", unwatched(FeatureCache.hold))
    monkeypatch.setattr(BatchPreparer, "fit_parts", unwatched(BatchPreparer.fit_parts))
    if "data.train_masks=masks" in options:  # Their sizes are measured once, as the cache is filled.
        monkeypatch.setattr(BatchPreparer, "size_factors", unwatched(BatchPreparer.size_factors))
    yield steps
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "options",
    [
        *(
            pytest.param([*options, f"data.cache={cache}"], id=f"{name}-cache-{cache}")
            for name, options in {**VARIANTS, "taught": ["teacher={}"]}.items()
            for cache in ("true", "false")
            if cache == "true" or name in ("cam", "cpg", "vit")  # Seeds and labels count each batch's tags.
        ),
        pytest.param(["data.num_workers=2"], id="workers"),
        pytest.param(["trainer.precision=16-mixed"], id="fp16"),
        pytest.param(["trainer.gradient_clip_val=1", "trainer.accumulate_grad_batches=2"], id="clipped"),
    ],
)
def test_no_step_of_any_phase_waits_for_the_gpu(teacher, watched_steps, options):
    options = [f"teacher={teacher}" if option == "teacher={}" else option for option in options]
    quiet = ["trainer.log_every_n_steps=100", "checkpoint.every_n_steps=100"]

    train("run", *GPU, *ALL_PHASES, *quiet, *options)

    assert set(watched_steps) >= set(range(1, STEPS))


@pytest.mark.parametrize(
    "options",
    [
        *(pytest.param(options, id=name) for name, options in VARIANTS.items()),
        pytest.param(["trainer.precision=16-mixed"], id="fp16"),
        pytest.param(["model=resnet50", "model.weights=null", "data.crop_size=160"], id="resnet50"),
    ],
)
def test_deterministic_runs_have_equal_bits_also_across_a_stop(options, monkeypatch):
    options = [*GPU, *ALL_PHASES, "trainer.deterministic=true", "data.cache=true", *options]
    whole = train("whole", *options)
    keep_loss = FiniteGuard.on_train_batch_end

    def stop_at_step_seven(guard, trainer, *rest):
        keep_loss(guard, trainer, *rest)
        if trainer.global_step == 7:
            signal_self(signal.SIGTERM)

    monkeypatch.setattr(FiniteGuard, "on_train_batch_end", stop_at_step_seven)
    with pytest.raises(SystemExit, match="143"):
        train("parts", *options)
    main(["resume=parts"])

    assert_same_training(whole, "parts")


@pytest.mark.parametrize(
    "options",
    [
        *(pytest.param(options, id=name) for name, options in VARIANTS.items()),
        pytest.param(["teacher={}", "data.cache=true"], id="taught"),
        pytest.param(["trainer.gradient_clip_val=0.1"], id="clipped"),
        pytest.param(["trainer.precision=16-mixed"], id="fp16"),
        pytest.param(["trainer.precision=16-mixed", "trainer.gradient_clip_val=0.1"], id="fp16-clipped"),
        pytest.param(["trainer.accumulate_grad_batches=3"], id="accumulated"),
        pytest.param(["model=resnet50", "model.weights=null", "data.crop_size=96"], id="resnet50"),
    ],
)
def test_replayed_steps_have_the_bits_of_steps_launched_op_by_op(teacher, options, monkeypatch):
    options = [f"teacher={teacher}" if option == "teacher={}" else option for option in options]
    options = [*GPU, *ALL_PHASES, "trainer.deterministic=true", "trainer.max_steps=30", *options]
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    plain = train("plain", *options, "trainer.cuda_graph=false")
    assert not replays
    replayed = train("replayed", *options)

    assert len(replays) >= 25
    assert_same_training(plain, replayed)
    assert history(plain) == history(replayed)


def train_through_nccl(_rank, devices):
    weights, replays, replay = [], [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    InPlaceABNSync._group = lambda layer: dist.group.WORLD if layer.training else None  # also on a lone rank
    ranks = {"accelerator": "gpu", "devices": devices, "strategy": "ddp", "precision": "bf16-mixed"}
    for cuda_graph in (False, True):
        data = fits.shapes()
        module = convert_sync_abn(fits.segmenter(data.classes, cuda_graph=cuda_graph))
        fits.fit(module, data, max_steps=30, deterministic=True, **ranks)
        weights.append(module.cpu().state_dict())
    return weights, len(replays)


@pytest.mark.parametrize("devices", [1, 2])
def test_replayed_steps_under_ddp_have_the_bits_of_eager_ones(devices):
    if torch.cuda.device_count() < devices:
        pytest.skip("needs two GPUs")

    for (eager, replayed), replays in fits.on_ranks(partial(train_through_nccl, devices=devices), devices):
        assert replays >= 25
        torch.testing.assert_close(replayed, eager, rtol=0, atol=0)


def test_replayed_steps_follow_the_blocks_of_a_set_that_outgrows_the_cache(monkeypatch, capsys):
    monkeypatch.setattr(datamodule, "images_that_fit", lambda *_: 16)
    options = [*GPU, *VARIANTS["ensemble"], "trainer.deterministic=true", "trainer.max_steps=30"]
    options += ["data.cache=auto", "data.num_train=40", "data.num_workers=2"]

    assert_same_training(train("plain", *options, "trainer.cuda_graph=false"), train("replayed", *options))
    assert "3 blocks of up to 16 images" in capsys.readouterr().out


def test_a_gpu_run_is_recorded_scores_the_same_again_and_goes_on_on_the_cpu(teacher):
    evaluate.main([f"ckpt={teacher}", "out=again"])
    main([f"resume={teacher}", "out=cpu", "trainer.accelerator=cpu", "ops=auto", "trainer.max_steps=13"])
    main(["resume=cpu", *GPU, "trainer.max_steps=14"])

    own = read_json(teacher / "metrics.json")
    assert own["confusion"] == read_json("again/metrics.json")["confusion"]
    assert own["peak_gpu_memory_mib"] > 0
    launches = read_json("cpu/provenance.json")["launches"]
    assert [launch["ops"] for launch in launches] == ["cuda", "reference", "cuda"]
    assert checkpoint("cpu")["global_step"] == 14


def test_gradients_can_be_clipped_in_half_precision():
    run = train("run", *GPU, "trainer.precision=16-mixed", "trainer.gradient_clip_val=1")

    assert checkpoint(run)["global_step"] == STEPS


def test_a_compiled_model_follows_the_eager_loss_curve(monkeypatch):
    # On 8x8 masks, TF32's rounding moves pixels across the thresholds, and the curves soon part.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    options = [*GPU, "trainer.precision=32", "trainer.log_every_n_steps=1"]

    runs = [train(f"run_{choice}", *options, f"model.compile={choice}") for choice in ("false", "true")]

    eager, compiled = ([float(row["loss"]) for row in history(run)] for run in runs)
    assert compiled == pytest.approx(eager, rel=0.05), (compiled, eager)


def share_one_gpu():
    """NCCL and Lightning both want a GPU for each rank; gloo does not."""
    join = dist.init_process_group
    dist.init_process_group = lambda _backend, **place: join("gloo", **place)
    device_parser._check_unique = lambda _devices: None


def test_two_ranks_on_one_gpu_pool_their_statistics(monkeypatch):
    options = [*GPU, "trainer.precision=32", "data.batch_size=5"]
    alone = checkpoint(train("one", *options, "trainer.max_time=00:00:00:00"))["state_dict"]
    monkeypatch.setattr(hardware, "_devices", lambda *_: (torch.device("cuda", 0),) * 2)
    monkeypatch.setattr(
        run_module,
        "run_on_local_ranks",
        lambda job, size: run_on_local_ranks(partial(sabotaged, share_one_gpu, (0, 1), job), size),
    )

    pooled = checkpoint(train("two", *options, "trainer.max_time=00:00:00:00"))["state_dict"]
    main(["resume=two", "trainer.max_time=null"])

    for name in (name for name in alone if name.endswith(("running_mean", "running_var"))):
        torch.testing.assert_close(pooled[name], alone[name], rtol=1e-2, atol=1e-3)
    assert read_json("two/metrics.json")["steps"] == STEPS
