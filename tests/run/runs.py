"""Tiny runs of the train command: in this process, or in ones forked from a server that has torch loaded."""

import csv
import json
import multiprocessing
import os
import re
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
import torch._dynamo  # The optimiser imports it on first use; the fork server should do so once.
from PIL import Image

import wsseg.training.run.launch  # noqa: F401
from tests.datasets import write_mask
from wsseg.cli.train import main
from wsseg.data import open_dataset

STEPS = 12
TINY = [
    "model=resnet_tiny",
    "data.size=32",
    "data.num_train=10",
    "data.num_val=5",
    "data.num_classes=2",
    "data.crop_size=32",
    "data.batch_size=4",
    "data.cache=false",
    "data.num_workers=0",
    "inference.size=32",
    "trainer.accelerator=cpu",
    f"trainer.max_steps={STEPS}",
    "trainer.log_every_n_steps=2",
    "checkpoint.every_n_steps=5",
    "logger=csv",
]
TINY_VIT = [
    "model=dinov2_small",
    "model.weights=null",
    "model.vit={hidden_size:32,num_hidden_layers:2,num_attention_heads:2}",
    "model.head_channels=32",
    "data.crop_size=56",
]
ALL_PHASES = ["method.mask_start=0.2", "method.switch_start=0.4", "method.teach_start=0.7"]
STUDENT = [*TINY_VIT, "method=ensemble", "method.teach_start=0.3", "method.switch_start=0.6"]
SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "train.py"
PATIENCE = 300

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


def train(out, *overrides):
    main([*TINY, f"out={out}", *overrides])
    return Path(out)


def write_masks(count=6):
    """Those of the first training images of `TINY`, in masks/."""
    shapes = open_dataset({"name": "shapes", "size": 32, "num_train": 10, "num_classes": 2})
    for record in shapes.split("train")[:count]:
        write_mask(Path("masks", record.name), record.read_mask())


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(list(map(str, arguments)))
    assert caught.value.code == 1
    return capsys.readouterr().err


def write_photos(root, count=12):
    root.mkdir()
    rows = ["image,tags,split"]
    for number in range(count):
        Image.new("RGB", (40, 30), (20 * number, 0, 255 * (number % 2))).save(root / f"{number}.jpg")
        rows.append(f"{number}.jpg,{'cat' if number % 2 else ''},{'val' if number < 2 else 'train'}")
    (root / "tags.csv").write_text("\n".join(rows))
    return [
        *(key for key in TINY if not re.match(r"data\.(size|num_[tvc])", key)),
        "data=folder",
        "trainer.max_steps=2",
    ]


def checkpoint(run):
    return torch.load(Path(run) / "checkpoints" / "last.ckpt", map_location="cpu", weights_only=True)


def history(run):
    """The rows of metrics.csv, without the one column that depends on the clock."""
    with (Path(run) / "metrics.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [{key: value for key, value in row.items() if key != "steps_per_second"} for row in rows]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".wsseg.lock")
    return {path: path.read_bytes() for path in files}


def assert_same_training(run, other):
    """Equal bits in the weights, the module's other state, the optimiser and the schedule."""
    first, second = checkpoint(run), checkpoint(other)
    assert first["global_step"] == second["global_step"]
    assert first["lr_schedulers"] == second["lr_schedulers"]
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    states = [saved["optimizer_states"][0]["state"] for saved in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def _child(arguments, log, folder, sabotage):
    os.setsid()
    os.chdir(folder)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if sabotage is not None:
        sabotage()
    main(arguments)


class Launch:
    """The command in a process of its own. `sabotage` runs there first."""

    def __init__(self, arguments, sabotage=None):
        self._log = Path(f"launch_{time.monotonic_ns()}.log").absolute()
        self._process = _processes.Process(
            target=_child, args=(list(map(str, arguments)), self._log, Path.cwd(), sabotage)
        )
        self._process.start()

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self._process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.005)

    def send(self, number):
        os.kill(self._process.pid, number)

    def wait(self):
        self._process.join(PATIENCE)
        status = self._process.exitcode
        if status is None:
            self.send(signal.SIGKILL)
        return status


def after_step(step, action, *arguments):
    """Do `action` once the optimiser has taken `step` steps, before that step is logged or saved."""
    from wsseg.training.run.callbacks import FiniteGuard

    keep_loss = FiniteGuard.on_train_batch_end

    def then_act(guard, trainer, *rest):
        keep_loss(guard, trainer, *rest)
        if trainer.global_step == step:
            action(*arguments)

    FiniteGuard.on_train_batch_end = then_act


def sabotaged(sabotage, ranks, job):
    """A rank's `job`, with `sabotage` run first on some of the ranks."""
    if int(os.environ["RANK"]) in ranks:
        sabotage()
    return job()


def signal_self(number):
    os.kill(os.getpid(), number)


def signal_group(number):
    """As a terminal or a scheduler does: the data workers get it too."""
    os.killpg(0, number)


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def kill_in_save(number):
    """SIGKILL with half of checkpoint `number` written."""
    fsync, saves = os.fsync, []

    def fsync_or_die(descriptor):
        size = os.fstat(descriptor).st_size
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".last.ckpt.partial"):
            saves.append(size)
            if len(saves) == number:
                os.ftruncate(descriptor, size // 2)
                signal_self(signal.SIGKILL)
        fsync(descriptor)

    os.fsync = fsync_or_die
