"""DINOv2, with or without registers, under the weight names of its published files.

timm's ViT joins query, key and value in one parameter, which the optimiser's state in checkpoints does not.
transformers renames the layers from release to release, and is slow to import.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.models.features import Backbone, Features, token_features
from wsseg.ops.tokens import added, added_and_normed, linear_gelu, normed

_EPS = 1e-6
# What a state dict from a newer transformers calls these layers.
_PUBLISHED_NAMES = {
    ".attention.q_proj.": ".attention.attention.query.",
    ".attention.k_proj.": ".attention.attention.key.",
    ".attention.v_proj.": ".attention.attention.value.",
    ".attention.o_proj.": ".attention.output.dense.",
}


def published_name(name: str) -> str:
    for other, published in _PUBLISHED_NAMES.items():
        name = name.replace(other, published)
    return name


class Dinov2(Backbone):
    """`vit` has the sizes, named as in the published config.json. `layers` counts blocks from 1."""

    def __init__(self, vit: Mapping[str, int], layers: Sequence[int] = ()) -> None:
        super().__init__()
        self.channels, self.stride, self.layers = vit["hidden_size"], vit["patch_size"], tuple(layers)
        self.embeddings = _Embeddings(vit)
        blocks = nn.ModuleList(_Block(vit) for _ in range(vit["num_hidden_layers"]))
        self.encoder = nn.ModuleDict({"layer": blocks})
        self.layernorm = nn.LayerNorm(self.channels, _EPS)

    def forward(self, images: Tensor) -> Features:
        height, width = (side // self.stride for side in images.shape[2:])

        def as_map(tokens: Tensor) -> Tensor:
            patches = tokens[:, 1 + self.embeddings.registers :].to(self.layernorm.weight.dtype)
            patches = self.layernorm(patches)  # (N, h * w, D)
            return patches.reshape(images.shape[0], height, width, self.channels).permute(0, 3, 1, 2)

        in_half, taken = _runs_in_half(images), []
        precision: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if in_half:  # The cache of cast weights does not tell one type from another.
            precision = torch.autocast(images.device.type, torch.half, cache_enabled=False)
        with precision:
            tokens = self.embeddings.in_half(images) if in_half else self.embeddings(images)
            for number, block in enumerate(self.encoder["layer"].children(), start=1):
                tokens = block(tokens)
                if number in self.layers:
                    taken.append(as_map(tokens))
        return token_features(as_map(tokens), torch.cat(taken, dim=1) if taken else None)


def _runs_in_half(images: Tensor) -> bool:
    """Where mixed precision needs no gradient, tokens stay in float16 throughout, as DINOv2 was trained.

    That moves far fewer bytes than bfloat16 layers between float32 sums do, and lies closer to float32.
    """
    return images.is_cuda and torch.is_autocast_enabled("cuda") and not torch.is_grad_enabled()


class _Embeddings(nn.Module):
    def __init__(self, vit: Mapping[str, int]) -> None:
        super().__init__()
        width, patch = vit["hidden_size"], vit["patch_size"]
        self.grid, self.registers = vit["image_size"] // patch, vit["num_register_tokens"]
        self.antialias = bool(vit["antialias"])
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        # Bicubic resizing has no deterministic backward, and these gain nothing from a short fine-tuning.
        positions = 0.02 * torch.randn(1, 1 + self.grid**2, width)
        self.position_embeddings = nn.Parameter(positions, requires_grad=False)
        if self.registers:
            self.register_tokens = nn.Parameter(torch.zeros(1, self.registers, width))
        self.patch_embeddings = nn.ModuleDict({"projection": nn.Conv2d(3, width, patch, stride=patch)})

    def forward(self, images: Tensor) -> Tensor:
        """-> the class token, the registers and the patches, (N, 1 + registers + h * w, D)."""
        patches = self.patch_embeddings["projection"](images)
        patches = patches + self._positions(*patches.shape[2:])
        return torch.cat([*self._leading(images.shape[0]), patches.flatten(2).mT], dim=1)

    def in_half(self, images: Tensor) -> Tensor:
        """`forward` in float16, as a matrix product: cuDNN is slow on three channels."""
        projection = cast(nn.Conv2d, self.patch_embeddings["projection"])
        side = projection.kernel_size[0]
        patches = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
        rows = patches.to(torch.half, memory_format=torch.contiguous_format).flatten(3).flatten(1, 2)
        weight = projection.weight.permute(0, 2, 3, 1).flatten(1)
        tokens = F.linear(rows, weight, projection.bias)
        tokens += self._positions(*patches.shape[1:3]).flatten(2).mT.half().contiguous()
        return torch.cat([*(each.half() for each in self._leading(len(images))), tokens], dim=1)

    def _leading(self, count: int) -> list[Tensor]:
        first = self.cls_token + self.position_embeddings[:, :1]
        return [
            each.expand(count, -1, -1)
            for each in (first, *([self.register_tokens] if self.registers else []))
        ]

    def _positions(self, height: int, width: int) -> Tensor:
        grid = self.position_embeddings[:, 1:].unflatten(1, (self.grid, -1)).permute(0, 3, 1, 2)
        by_products = grid.is_cuda and not torch.compiler.is_exporting()
        return (self._resized_by_products if by_products else self._resized)(grid, height, width)

    def _resized(self, grid: Tensor, height: int, width: int) -> Tensor:
        return F.interpolate(grid, (height, width), mode="bicubic", antialias=self.antialias)

    def _resized_by_products(self, grid: Tensor, height: int, width: int) -> Tensor:
        """CUDA's bicubic kernel gives all channels of a place to one thread, and takes milliseconds."""
        identity = torch.eye(self.grid, dtype=grid.dtype, device=grid.device)[None, None]
        with torch.autocast(grid.device.type, enabled=False):
            down, across = (self._resized(identity, side, self.grid)[0, 0] for side in (height, width))
            return down @ grid @ across.T


class _Block(nn.Module):
    def __init__(self, vit: Mapping[str, int]) -> None:
        super().__init__()
        width, inner = vit["hidden_size"], vit["hidden_size"] * vit["mlp_ratio"]
        self.heads = vit["num_attention_heads"]
        # Keep this order: a run knows its teacher by a hash of the weights, taken in the state dict's order.
        self.norm1 = nn.LayerNorm(width, _EPS)
        inputs = nn.ModuleDict({name: nn.Linear(width, width) for name in ("query", "key", "value")})
        output = nn.ModuleDict({"dense": nn.Linear(width, width)})
        self.attention = nn.ModuleDict({"attention": inputs, "output": output})
        self.layer_scale1 = nn.ParameterDict({"lambda1": torch.ones(width)})
        self.norm2 = nn.LayerNorm(width, _EPS)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})
        self.layer_scale2 = nn.ParameterDict({"lambda1": torch.ones(width)})

    def forward(self, tokens: Tensor) -> Tensor:
        inputs = normed(tokens, self.norm1)
        query, key, value = (
            linear(inputs).unflatten(2, (self.heads, -1)).transpose(1, 2)  # (N, heads, tokens, D / heads)
            for linear in self.attention["attention"].children()
        )
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        update = self.attention.get_submodule("output.dense")(mixed)
        tokens, inputs = added_and_normed(tokens, update, self.layer_scale1["lambda1"], self.norm2)
        hidden = linear_gelu(inputs, cast(nn.Linear, self.mlp["fc1"]))
        return added(tokens, self.mlp["fc2"](hidden), self.layer_scale2["lambda1"])
