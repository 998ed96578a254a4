"""Two real gloo ranks, on the CPU or sharing one GPU, against one process with the whole batch."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchvision.models.resnet import Bottleneck

from tests.ops.abn_cases import assert_near
from wsseg.nn import InPlaceABN, InPlaceABNSync, convert_batchnorm, convert_sync_abn
from wsseg.ops import use_backend


def layers():
    return nn.Sequential(
        InPlaceABN(8, activation="relu"), InPlaceABN(8), InPlaceABN(8, activation="elu", exact=True)
    )


def block():
    return convert_batchnorm(
        Bottleneck(8, 4, downsample=nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16)))
    )


def step(model, x, weights):
    x = x.clone().requires_grad_()
    out = model(x)
    grads = torch.autograd.grad((out * weights[:, : out.shape[1]]).sum(), [x, *model.parameters()])
    return out, grads[0], grads[1:]


def compare_on_rank(rank, device, rendezvous):
    torch.manual_seed(0)
    cases = []
    for build, dtype in [(layers, torch.float32), (layers, torch.float64), (block, torch.float64)]:
        for first_rank_has, memory_format in [
            (3, torch.channels_last),
            (4, torch.contiguous_format),
            (0, torch.channels_last),
        ]:
            alone = build().to(device, dtype)
            x = (torch.randn(4, 8, 4, 6) + torch.arange(4).view(4, 1, 1, 1)).to(
                device, dtype, memory_format=memory_format
            )
            mine = slice(first_rank_has) if rank == 0 else slice(first_rank_has, None)
            cases.append((alone, convert_sync_abn(copy.deepcopy(alone)), x, mine))

    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=2, timeout=timeout)
    with use_backend("cuda" if device.type == "cuda" else "auto"):
        for alone, synced, x, mine in cases:
            tolerance = 1e-3 if x.dtype == torch.float32 else 1e-8
            weights = torch.randn(4, 16, 4, 6).to(x)
            out, grad_x, grads = step(alone, x, weights)
            my_out, my_grad_x, my_grads = step(synced, x[mine], weights[mine])
            assert_near(my_out, out[mine], tolerance, "output")
            assert_near(my_grad_x, grad_x[mine], tolerance, "grad x")
            total = torch.cat([each.flatten() for each in my_grads])
            dist.all_reduce(total)
            assert_near(total, torch.cat([each.flatten() for each in grads]), tolerance, "grad parameters")
            torch.testing.assert_close(synced.state_dict(), alone.state_dict())
        if rank == 0:  # evaluation must not wait for the other ranks
            assert_near(synced.eval()(x), alone.eval()(x), tolerance, "evaluation")
    dist.destroy_process_group()


@pytest.mark.slow
def test_uneven_ranks_built_before_the_group_equal_one_process(device, tmp_path):
    torch.multiprocessing.spawn(compare_on_rank, (device, (tmp_path / "rendezvous").as_uri()), nprocs=2)


def test_without_a_group_it_is_the_ordinary_layer():
    x = torch.randn(4, 3, 5)
    assert torch.equal(InPlaceABNSync(3)(x.clone()), InPlaceABN(3)(x.clone()))


@pytest.mark.slow
def test_lightnings_sync_conversion_keeps_the_activation():
    from lightning.pytorch.plugins import TorchSyncBatchNorm  # here, so that the ranks above start sooner

    model = nn.Sequential(layers(), block())
    x = torch.randn(4, 8, 3, 3)
    assert torch.equal(TorchSyncBatchNorm().apply(copy.deepcopy(model))(x), model(x))


def test_sync_batch_norm_converts_to_the_synced_layer():
    assert type(convert_batchnorm(nn.Sequential(nn.SyncBatchNorm(2), nn.ReLU()))[0]) is InPlaceABNSync
