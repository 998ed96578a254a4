import gc
import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

from wsseg.nn import CPGSwitch

# Of four planes, one switches, one is only eligible, one has no tag and one has a NaN loss.
ONE_CALL = {"eligible_count": 2, "switched_count": 1, "eligible_loss": 2.0625, "switched_loss": 0.0625}


def inputs(device="cpu"):
    seeds = torch.zeros(1, 4, 2, 2, device=device)
    loss, labels = torch.tensor([[[0.0625, 2, 0, math.nan]], [[1, 1, 0, 1]]], device=device)
    return seeds, seeds, loss, labels, torch.ones_like(loss)


def figures(switch):
    return {name: value.item() for name, value in switch.read_figures().items()}


def times(calls):
    return {name: calls * value for name, value in ONE_CALL.items()}


def test_it_switches_only_inside_its_window():
    switch = CPGSwitch(start_iter=1, max_iter=3)
    assert [switch(*inputs()).sum().item() for _ in range(4)] == [0, 2, 2, 0]
    assert figures(switch) == {**times(4), "switched_count": 2, "switched_loss": 0.125}
    assert figures(switch) == times(0)


def test_eval_mode_switches_but_does_not_count():
    switch = CPGSwitch().eval()
    assert switch(*inputs()).sum() == 2
    assert (switch.count, figures(switch)) == (0, times(0))


def test_count_and_sums_survive_a_checkpoint_and_a_cast():
    switch, restored, file = CPGSwitch(), CPGSwitch().bfloat16(), io.BytesIO()
    for _ in range(257):
        switch(*inputs())
    torch.save(switch.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (restored.count, figures(restored)) == (257, times(257))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_it_compiles_once_for_the_whole_schedule(device):
    torch.compiler.reset()
    switch = CPGSwitch(start_iter=1).to(device)
    compiled = torch.compile(switch, fullgraph=True, backend="aot_eager")
    assert compiled(*inputs(device)).sum() == 0
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(*inputs(device)).sum() == 2
    assert figures(switch) == {**times(2), "switched_count": 1, "switched_loss": 0.0625}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.switch = CPGSwitch()

    def forward(self, factor):
        seeds, logits, loss, labels, scores = inputs()
        return self.scale * self.switch(seeds, logits, loss, labels * factor, scores).sum()


def run_rank(rank, rendezvous):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(Model())
    for _ in range(3):
        model(rank).backward()  # Only rank 1 sees tags, so a broadcast from rank 0 would erase everything.
    switch = model.module.switch
    switch.pool_figures()
    saved = [switch.state_dict()]
    dist.broadcast_object_list(saved)
    assert figures(switch) == times(3)
    switch.load_state_dict(saved[0])
    model(1).backward()
    assert figures(switch) == times(5)
    del model  # It holds the group, whose threads would abort the process if they ran on into its exit.
    gc.collect()
    dist.destroy_process_group()


@pytest.mark.slow
def test_figures_add_up_over_ranks_and_across_a_checkpoint(tmp_path):
    mp.spawn(run_rank, args=((tmp_path / "rendezvous").as_uri(),), nprocs=2)
