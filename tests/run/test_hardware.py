from unittest.mock import Mock

import pytest
import torch

from wsseg.training.run.hardware import choose_hardware
from wsseg.training.run.ranks import Ranks, launcher_variables

DEFAULTS = {"accelerator": "auto", "devices": 1, "num_nodes": 1, "precision": "auto"}


def pretend_gpus(monkeypatch, *capabilities):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])


@pytest.mark.parametrize(
    ("gpus", "devices", "chosen", "precision"),
    [
        ([], 1, ["cpu"], "32-true"),
        ([(9, 0), (9, 0)], 1, ["cuda:0"], "bf16-mixed"),
        ([(7, 5)], 1, ["cuda:0"], "16-mixed"),
        ([(7, 5), (8, 0)], [1], ["cuda:1"], "bf16-mixed"),
        ([(7, 5), (8, 0)], -1, ["cuda:0", "cuda:1"], "16-mixed"),
    ],
)
def test_one_device_unless_asked_and_the_best_precision_that_all_have(
    monkeypatch, gpus, devices, chosen, precision
):
    pretend_gpus(monkeypatch, *gpus)

    hardware = choose_hardware({**DEFAULTS, "devices": devices}, None)

    assert list(map(str, hardware.devices)) == chosen
    assert hardware.precision == precision


@pytest.mark.parametrize("devices", [0, 2, [], [3], "many"])
def test_gpus_that_are_not_there_are_refused(monkeypatch, devices):
    pretend_gpus(monkeypatch, (9, 0))

    with pytest.raises(ValueError, match=r"trainer\.devices is .* the 1 GPUs"):
        choose_hardware({**DEFAULTS, "devices": devices}, None)


def test_srun_decides_the_ranks_and_a_batch_script_alone_is_one_process(monkeypatch):
    pretend_gpus(monkeypatch, *[(8, 0)] * 4)
    for name, value in {"NTASKS": 8, "NTASKS_PER_NODE": 4, "NNODES": 2, "JOB_NAME": "masks"}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert launcher_variables() == {}

    step = {"STEP_NUM_TASKS": 8, "PROCID": 5, "LOCALID": 1, "NODEID": 1, "STEP_NODELIST": "gpu[03-04]"}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    launcher = launcher_variables()
    hardware = choose_hardware(DEFAULTS, launcher)

    assert (launcher["RANK"], launcher["LOCAL_RANK"], launcher["MASTER_ADDR"]) == ("5", "1", "gpu03")
    assert (len(hardware.devices), hardware.num_nodes) == (4, 2)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "5,3")
    with pytest.raises(ValueError, match="--ntasks-per-node"):
        launcher_variables()


def test_gpu_ranks_share_one_nccl_group_that_outwaits_a_long_cache_fill(monkeypatch):
    for name in ("init_process_group", "new_group"):
        monkeypatch.setattr(torch.distributed, name, Mock())
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("LOCAL_RANK", "1")

    ranks = Ranks(2, (torch.device("cuda", 0), torch.device("cuda", 1)))

    [(backend,), options] = torch.distributed.init_process_group.call_args
    assert (backend, ranks.device.index) == ("nccl", 1) and options["timeout"].total_seconds() >= 3600
    torch.distributed.new_group.assert_not_called()
