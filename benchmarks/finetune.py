"""A fine-tuning step of DINOv2-B, forward and backward, beside timm's, as it comes and compiled.

On a GPU all three are replayed from a CUDA graph, as training does, so that none waits for the host.
"""

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import timm
import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from benchmarks.harness import Bench, Row, check_agreement
from wsseg.models import build_network

_TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TIMM_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}
Encoder = Callable[[Any, Tensor], Tensor]  # a model and images -> tokens (N, h * w, D)
# The tokens and the gradient that has come furthest, and the figures by their name and unit.
Measured = tuple[list[Tensor], dict[tuple[str, str], float]]


def our_tokens(model: Any, images: Tensor) -> Tensor:
    return model(images).deep.flatten(2).mT


def timm_tokens(model: Any, images: Tensor) -> Tensor:
    return model.forward_features(images)[:, 1:]


def timm_twin(ours: nn.Module, vit: Mapping[str, int], side: int) -> nn.Module:
    """timm's DINOv2 with our weights. Its positions are resized once, and not in each step as ours are."""
    weights = {}
    for name, weight in ours.state_dict().items():
        for our_part, their_part in _TIMM_NAMES.items():
            name = name.replace(our_part, their_part)
        weights[name] = weight
    for name in [name for name in weights if ".query." in name]:
        thirds = [weights.pop(name.replace("query", third)) for third in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(thirds)
    grid = [side // vit["patch_size"]] * 2
    weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], grid, antialias=False)
    twin: Any = timm.create_model(
        "vit_base_patch14_dinov2",
        img_size=side,
        embed_dim=vit["hidden_size"],
        depth=vit["num_hidden_layers"],
        num_heads=vit["num_attention_heads"],
    )
    twin.load_state_dict(weights)
    twin.pos_embed.requires_grad_(False)
    return twin


def operations(vit: Mapping[str, int], count: int, side: int) -> float:
    """Of the blocks' products in one step, with backward as twice forward. Recomputing does not count."""
    width, tokens = vit["hidden_size"], 1 + (side // vit["patch_size"]) ** 2
    per_token = (4 + 2 * vit["mlp_ratio"]) * width**2 + 2 * tokens * width
    return 3 * 2 * per_token * tokens * count * vit["num_hidden_layers"]


def product_rate(bench: Bench) -> float:
    """Operations a second in a large bfloat16 product."""
    matrix = torch.randn(8192, 8192, device=bench.device, dtype=torch.bfloat16)
    return 2 * len(matrix) ** 3 / bench.device_time(lambda: matrix @ matrix) * 1e6


def measure(bench: Bench, model: nn.Module, encode: Encoder, images: Tensor, tokens_grad: Tensor) -> Measured:
    model = copy.deepcopy(model).to(bench.device)

    def step() -> Tensor:
        model.zero_grad()
        with torch.autocast(bench.device.type, torch.bfloat16, enabled=bench.on_gpu):
            tokens = encode(model, images)
        tokens.backward(tokens_grad)
        return tokens.detach()

    start = time.perf_counter()
    tokens = step().cpu()
    figures = {("first step", "s"): time.perf_counter() - start}
    [first_layer] = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    assert first_layer.weight.grad is not None
    results = [tokens, first_layer.weight.grad.cpu()]
    if bench.on_gpu:
        figures["peak memory", "MiB"] = bench.peak_memory(step)
    figures["step", "ms"] = (bench.replay_time if bench.on_gpu else bench.wall_time)(step) / 1e3
    return results, figures


def run(bench: Bench) -> Iterator[Row]:
    count, side = (2, 28) if bench.small else (16, 448) if bench.on_gpu else (2, 224)
    network = build_network({"name": "dinov2_base", "vit": _TINY if bench.small else None}, 1)
    vit, name = network.spec["vit"], f"DINOv2-B, {count}x3x{side}x{side} {'bf16' if bench.on_gpu else 'fp32'}"
    twin = timm_twin(network.backbone, vit, side)
    images = torch.randn(count, 3, side, side, device=bench.device)
    tokens_grad = torch.randn(count, (side // vit["patch_size"]) ** 2, vit["hidden_size"]).to(images)

    def measured(model: nn.Module, encode: Encoder) -> Measured:
        found = measure(bench, model, encode, images, tokens_grad)
        torch.cuda.empty_cache()  # of the graph's pool, which would count for the next one
        return found

    ours = {"": measured(network.backbone, our_tokens)}
    if bench.on_gpu:
        with bench.memory_cap(8 * 2**30):
            ours[", within 8 GiB"] = measured(network.backbone, our_tokens)
    expected, eager = measured(twin, timm_tokens)
    compiled = measured(twin, torch.compile(timm_tokens, dynamic=False))[1] if bench.compile else {}
    for label, (results, figures) in ours.items():
        error = check_agreement(name, results, expected, 0.05 if bench.on_gpu else 1e-3)
        for (figure, unit), value in figures.items():
            notes: dict[str, float | str] = {"error": error}
            if figure == "step" and bench.on_gpu:
                rate = operations(vit, count, side) / value * 1e3
                notes |= {"TFLOP/s": rate / 1e12, "share of a large product's": rate / product_rate(bench)}
            peers = eager[figure, unit], compiled.get((figure, unit))
            yield Row(f"{name}{label}: {figure}", unit, value, *peers, notes=notes)
