"""DINOv2, with or without registers, under the weight names of its published files.

timm's ViT joins query, key and value in one parameter, which the optimiser's state in checkpoints does not.
transformers renames the layers from release to release, and is slow to import.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.models.features import Backbone, Features
from wsseg.ops.fold import fold_norm, fold_scale
from wsseg.ops.linear import linear
from wsseg.ops.tokens import add_and_norm, feed_forward, project_three

_EPS = 1e-6
_FOLDING_DEVICES = ("cuda",)
# What a state dict from a newer transformers calls these layers.
_PUBLISHED_NAMES = {
    ".attention.q_proj.": ".attention.attention.query.",
    ".attention.k_proj.": ".attention.attention.key.",
    ".attention.v_proj.": ".attention.attention.value.",
    ".attention.o_proj.": ".attention.output.dense.",
}


def published_name(name: str) -> str:
    """A weight's name in the published backbone. In a model with a head, it has a prefix."""
    name = name.removeprefix("dinov2.").removeprefix("dinov2_with_registers.")
    for other, published in _PUBLISHED_NAMES.items():
        name = name.replace(other, published)
    return name


class Dinov2(Backbone):
    """`vit` has the sizes, named as in the published config.json. `layers` counts blocks from 1."""

    replay_safe = True

    def __init__(self, vit: Mapping[str, int], layers: Sequence[int] = ()) -> None:
        super().__init__()
        self.channels, self.stride, self.layers = vit["hidden_size"], vit["patch_size"], tuple(layers)
        self.embeddings = _Embeddings(vit)
        blocks = nn.ModuleList(_Block(vit) for _ in range(vit["num_hidden_layers"]))
        self.encoder = nn.ModuleDict({"layer": blocks})
        self.layernorm = nn.LayerNorm(self.channels, _EPS)

    @property
    def repeated_blocks(self) -> nn.ModuleList:
        """Blocks on tokens (N, T, channels) that differ only in their parameters. An export traces one."""
        return cast(nn.ModuleList, self.encoder["layer"])

    def forward(self, images: Tensor) -> Features:
        grid = (images.shape[2] // self.stride, images.shape[3] // self.stride)
        dtype = _folded_dtype(images)
        if dtype is None:
            patches = list(self._plain(images))
        else:
            with torch.autocast(images.device.type, enabled=False):
                patches = list(self._folded(images, dtype))
        maps = [each.reshape(images.shape[0], *grid, self.channels).permute(0, 3, 1, 2) for each in patches]
        return Features(maps[-1], layers=torch.cat(maps[: len(self.layers)], dim=1) if self.layers else None)

    def _plain(self, images: Tensor) -> Iterator[Tensor]:
        """The patches' normalised tokens (N, h * w, D) after each block of `layers`, and after the last."""
        tokens = self.embeddings(images)
        for block, is_output in self._blocks():
            tokens = block(tokens)
            if is_output:
                patches = tokens[:, 1 + self.embeddings.registers :]
                yield self.layernorm(patches.to(self.layernorm.weight.dtype))

    def _folded(self, images: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        """`_plain` with products in `dtype`, and with norms and layer scales folded into the weights."""
        tokens, update = self.embeddings.in_two_parts(images, dtype)
        is_narrow = dtype == torch.half and not torch.is_grad_enabled()
        tokens = tokens.to(dtype if is_narrow else torch.float32).expand_as(update)
        tokens, normed = add_and_norm(tokens, update, torch.zeros_like(self.layernorm.bias), _EPS)
        for block, is_output in self._blocks():
            tokens, normed = block.folded(tokens, normed)
            if is_output:
                patches = normed[:, 1 + self.embeddings.registers :]
                yield torch.addcmul(self.layernorm.bias, patches, self.layernorm.weight)

    def _blocks(self) -> Iterator[tuple["_Block", bool]]:
        blocks = cast(list[_Block], list(self.repeated_blocks))
        for number, block in enumerate(blocks, start=1):
            yield block, number in self.layers or number == len(blocks)


def _folded_dtype(images: Tensor) -> torch.dtype | None:
    """The dtype of the folded blocks' products, or None for the plain blocks.

    Where no gradient is needed, tokens stay in float16 throughout, as DINOv2 was trained. That moves far
    fewer bytes than bfloat16 layers between float32 sums do, and lies closer to float32.
    """
    kind = images.device.type
    if kind not in _FOLDING_DEVICES or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind) if torch.is_grad_enabled() else torch.half


class _Embeddings(nn.Module):
    def __init__(self, vit: Mapping[str, int]) -> None:
        super().__init__()
        width, patch = vit["hidden_size"], vit["patch_size"]
        self.grid, self.registers = vit["image_size"] // patch, vit["num_register_tokens"]
        self.antialias = bool(vit["antialias"])
        self.cls_token = nn.Parameter(_random_tokens(1, width))
        # Bicubic resizing has no deterministic backward, and these gain nothing from a short fine-tuning.
        positions = _random_tokens(1 + self.grid**2, width)
        self.position_embeddings = nn.Parameter(positions, requires_grad=False)
        if self.registers:
            self.register_tokens = nn.Parameter(torch.zeros(1, self.registers, width))
        self.patch_embeddings = nn.ModuleDict({"projection": nn.Conv2d(3, width, patch, stride=patch)})

    def forward(self, images: Tensor) -> Tensor:
        """-> the class token, the registers and the patches, (N, 1 + registers + h * w, D)."""
        patches = self.patch_embeddings["projection"](images)
        patches = patches + self._positions(*patches.shape[2:])
        return torch.cat([*self._leading(images.shape[0]), patches.flatten(2).mT], dim=1)

    def in_two_parts(self, images: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`forward` as a sum: what all images share (1, T, D), and the pixels' part (N, T, D) in `dtype`.

        The second is a matrix product, as cuDNN is slow on three channels.
        """
        projection = cast(nn.Conv2d, self.patch_embeddings["projection"])
        side = projection.kernel_size[0]
        patches = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
        positions = self._positions(*patches.shape[1:3]).flatten(2).mT + cast(Tensor, projection.bias)
        rows = patches.to(dtype, memory_format=torch.contiguous_format).flatten(3).flatten(1, 2)
        weight = projection.weight.permute(0, 2, 3, 1).flatten(1).to(dtype)
        padding = (0, -rows.shape[2] % 8)  # Tensor cores want rows of 16 bytes.
        update = F.linear(F.pad(rows, (*padding, 1 + self.registers, 0)), F.pad(weight, padding))
        return torch.cat([*self._leading(1), positions], dim=1), update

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


def _random_tokens(count: int, width: int) -> Tensor:
    tokens = torch.empty(1, count, width)
    # On the meta device, drawing would import torch's compiler, which takes a second.
    return tokens if tokens.is_meta else 0.02 * tokens.normal_()


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class _Block(nn.Module):
    def __init__(self, vit: Mapping[str, int]) -> None:
        super().__init__()
        width, inner = vit["hidden_size"], vit["hidden_size"] * vit["mlp_ratio"]
        self.heads = vit["num_attention_heads"]
        # Keep this order: a run knows its teacher by a hash of the weights, taken in the state dict's order.
        self.norm1 = nn.LayerNorm(width, _EPS)
        inputs = nn.ModuleDict({name: _Linear(width, width) for name in ("query", "key", "value")})
        output = nn.ModuleDict({"dense": _Linear(width, width)})
        self.attention = nn.ModuleDict({"attention": inputs, "output": output})
        self.layer_scale1 = nn.ParameterDict({"lambda1": torch.ones(width)})
        self.norm2 = nn.LayerNorm(width, _EPS)
        self.mlp = nn.ModuleDict({"fc1": _Linear(width, inner), "fc2": _Linear(inner, width)})
        self.layer_scale2 = nn.ParameterDict({"lambda1": torch.ones(width)})

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        mixed = self._attend(*(layer(normed) for layer in self.attention["attention"].children()))
        tokens = tokens + self.attention.get_submodule("output.dense")(mixed) * self.layer_scale1["lambda1"]
        hidden = F.gelu(self.mlp["fc1"](self.norm2(tokens)))
        return tokens + self.mlp["fc2"](hidden) * self.layer_scale2["lambda1"]

    def folded(self, tokens: Tensor, normed: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` on the tokens and their norm without its affine step, in whose dtype the products run."""
        *inputs, dense, fc1, fc2 = (layer for layer in self.modules() if isinstance(layer, nn.Linear))
        dtype = normed.dtype
        weight, bias = torch.cat([each.weight for each in inputs]), torch.cat([each.bias for each in inputs])
        projection = fold_norm(weight, bias, self.norm1.weight, self.norm1.bias, dtype)
        mixed = self._attend(*project_three(normed, projection))
        output = fold_scale(dense.weight, dense.bias, self.layer_scale1["lambda1"], dtype)
        tokens, normed = add_and_norm(tokens, F.linear(mixed, output.weight), output.bias, _EPS)

        first = fold_norm(fc1.weight, fc1.bias, self.norm2.weight, self.norm2.bias, dtype)
        second = fold_scale(fc2.weight, fc2.bias, self.layer_scale2["lambda1"], dtype)
        return add_and_norm(tokens, feed_forward(normed, first, second.weight), second.bias, _EPS)

    def _attend(self, *query_key_value: Tensor) -> Tensor:
        query, key, value = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in query_key_value)
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
