"""Starting the GPU early. This module must not import Lightning, which loads meanwhile."""

import contextlib
import os

import torch
import torch.nn.functional as F

from wsseg.config.run import TrainerSettings


def wake_gpu(trainer: TrainerSettings) -> None:
    """Start CUDA and load its libraries, if the run is sure to use the first GPU alone."""
    is_alone = trainer.devices == 1 and not {"LOCAL_RANK", "SLURM_PROCID"} & os.environ.keys()
    # A deterministic run has to set cuBLAS up in its own way.
    if not is_alone or trainer.accelerator == "cpu" or trainer.deterministic:
        return
    with contextlib.suppress(RuntimeError):  # The run meets the same fault, and names it.
        if torch.cuda.is_available():
            values = torch.zeros((8, 8, 64, 64), dtype=torch.half, device="cuda")
            F.conv2d(values, values[:, :, :3, :3].contiguous())
            F.linear(values, values[0, 0], values[0, 0, 0])
            F.scaled_dot_product_attention(values, values, values)
