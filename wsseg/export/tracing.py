"""A predictor's `Pipeline` as an ONNX graph.

Tracing is slow, so what repeats is traced once: the network, which runs at each scale, and a transformer's
block. Stand-ins hold their places in the graph around them, and are then replaced by their nodes.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnxscript.optimizer
import torch
import torch._dynamo  # Every trace needs it, so it is loaded before any forks.
from onnxscript import ir
from torch import Tensor, nn

from wsseg.data import PixelFormat
from wsseg.export.operators import OpaqueResizing, translations, without_specks
from wsseg.inference.pipeline import Pipeline
from wsseg.inference.predictor import Predictor
from wsseg.models import Network
from wsseg.nn import revert_batchnorm
from wsseg.workers import without_garbage_collection

_OPSET = 18
_IR_VERSION = 8  # the oldest that holds this opset, for the sake of older runtimes
_DOMAIN = "wsseg"


def plain_copy(network: Network, dtype: torch.dtype) -> Network:
    """With layers of `dtype` that ONNX knows. In float32, it shares the parameters."""
    shared = {
        id(each): nn.Parameter(each.detach().to(dtype), requires_grad=False) for each in network.parameters()
    }
    return revert_batchnorm(copy.deepcopy(network, shared)).requires_grad_(False).to(dtype).eval()


def trace_block(network: Network) -> ir.Model | None:
    """The first of a `plain_copy`'s repeated blocks, if it has any."""
    if not (blocks := _repeated_blocks(network)):
        return None
    tokens = next(blocks.parameters()).new_zeros(2, 19, network.backbone.channels)
    return trace(blocks[0], tokens, (0, 1))


def trace_network(network: Network, block: Callable[[], ir.Model | None]) -> ir.Model:
    """A `plain_copy`, which is used up: float32 `views` (N, 3, H, W) -> mask and tag logits.

    `block` gives its `trace_block`, and is called as late as can be.
    """
    dtype, blocks = next(network.parameters()).dtype, _repeated_blocks(network)
    weights = [each.state_dict() for each in blocks]
    for number in range(len(blocks)):
        blocks[number] = _BlockStandIn()
    # Sizes that are equal or 1 would be taken for constants, and so would a top-k pooling of one pixel.
    views = torch.zeros(2, 3, 17 * network.size_multiple, 23 * network.size_multiple)
    model = trace(_InPrecision(network, dtype), views, (0, 2, 3), input_names=["views"])
    if body := block():
        _inline(model, "Block", body, weights)
    return _folded(model)


def trace_pipeline(predictor: Predictor) -> ir.Model:
    """All that lies around the network, from `photos` to `mask`, `tags`, `maps` and `present`."""
    count, pipeline, pixels = len(predictor.classes), predictor.pipeline, predictor.pixels
    pipeline.network = _NetworkStandIn(count, predictor.network.size_multiple)  # type: ignore[assignment]
    is_rgb = not (pixels.range or pixels.bands)
    types, sizes = ir.DataType, ["batch", "height", "width"]
    ends = {
        "photos": (
            types.FLOAT,
            ["batch", 3 if is_rgb else "bands", "height", "width"],
            "RGB from 0 to 1" if is_rgb else "the file's own bands and values",
        ),
        "mask": (types.UINT8, sizes, "0 is background, k is class k"),
        "tags": (types.FLOAT, ["batch", count], "each class's probability"),
        "maps": (types.FLOAT, ["batch", count, "map_height", "map_width"], "unrefined"),
        "present": (types.BOOL, ["batch", count], "whether the image shows each class"),
    }
    images = torch.empty(2, 3 if is_rgb else 5 + max(pixels.bands or [0]), 701, 903)
    names = {"input_names": ["photos"], "output_names": list(ends)[1:]}
    model = trace(_WholeModel(pipeline, pixels), images, (0, 2, 3) if is_rgb else range(4), **names)
    model = _folded(model)
    for value, (dtype, shape, meaning) in zip(
        [*model.graph.inputs, *model.graph.outputs], ends.values(), strict=True
    ):
        value.dtype, value.shape, value.doc_string = dtype, ir.Shape(shape), meaning
    return model


def join(pipeline: ir.Model, network: ir.Model, metadata: Mapping[str, str]) -> onnx.ModelProto:
    """The whole model, with the network's weights stored once. Both parts are used up."""
    _inline(pipeline, "Network", network)
    pipeline.metadata_props.update(metadata)
    pipeline.ir_version, pipeline.producer_name = _IR_VERSION, "wsseg"
    pipeline.graph.metadata_props.clear()
    for node in ir.traversal.RecursiveGraphIterator(pipeline.graph):
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
    model = ir.to_proto(pipeline)
    del model.graph.value_info[:]  # those of the stand-ins do not hold
    return model


def trace(module: nn.Module, example: Tensor, free: Sequence[int], **options: Any) -> ir.Model:
    """`free` are the axes of the input that may have any size."""
    # The exporter warns about its own internals, on which a user cannot act.
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        # A trace makes millions of objects, and little garbage.
        with without_garbage_collection(), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                (example,),
                dynamic_shapes=(dict.fromkeys(free, torch.export.Dim.DYNAMIC),),
                opset_version=_OPSET,
                custom_translation_table=translations(),
                optimize=False,  # runtimes do that as they load a model
                verbose=False,
                **options,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    onnxscript.optimizer.inline(program.model)
    return program.model


def _folded(model: ir.Model) -> ir.Model:
    onnxscript.optimizer.fold_constants(model)
    onnxscript.optimizer.remove_unused_nodes(model)
    return model


def _repeated_blocks(network: Network) -> nn.ModuleList:
    return getattr(getattr(network, "backbone", None), "repeated_blocks", nn.ModuleList())


def _inline(model: ir.Model, name: str, body: ir.Model, weights: Sequence[Mapping[str, Tensor]] = ()) -> None:
    """Put the nodes of `body` in the place of each stand-in of that `name`.

    They share its weights, but for those that `weights` has for each of them.
    """
    calls = [node for node in model.graph if (node.domain, node.op_type) == (_DOMAIN, name)]
    for key in list(body.graph.initializers):
        inner = body.graph.initializers.pop(key)
        is_shared = not (weights and key in weights[0])
        for number, call in enumerate(calls):
            full_name = f"{name}/{key}" if is_shared else f"{name}{number}/{key}"
            if full_name not in model.graph.initializers:
                values = inner.const_value if is_shared else ir.Tensor(weights[number][key].numpy())
                outer = ir.Value(name=full_name, shape=inner.shape, type=inner.type, const_value=values)
                model.graph.register_initializer(outer)
            call.resize_inputs(len(call.inputs) + 1)
            call.replace_input_with(len(call.inputs) - 1, model.graph.initializers[full_name])
        inner.const_value = None
        body.graph.inputs.append(inner)
    function = ir.Function(_DOMAIN, name, graph=body.graph, attributes=[])
    model.functions[function.identifier()] = function
    onnxscript.optimizer.inline(model)
    model.opset_imports.clear()
    model.opset_imports[""] = _OPSET


class _InPrecision(nn.Module):
    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, views: Tensor) -> list[Tensor]:
        with OpaqueResizing():
            return [logits.float() for logits in self.network(views.to(self.dtype))]


class _BlockStandIn(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{_DOMAIN}::Block", [tokens], dtype=tokens.dtype, shape=tokens.shape, version=1
        )


class _NetworkStandIn(nn.Module):
    """The pipeline never asks for the logits' size."""

    def __init__(self, num_classes: int, size_multiple: int) -> None:
        super().__init__()
        self.num_classes, self.size_multiple = num_classes, size_multiple

    def forward(self, views: Tensor) -> Any:
        tags = (views.shape[0], self.num_classes)
        return torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::Network", [views], dtypes=[views.dtype] * 2, shapes=[(*tags, 5, 7), tags], version=1
        )


class _WholeModel(nn.Module):
    """The pipeline, after what reading does to values (N, bands, H, W), and before what `cleaned` does."""

    def __init__(self, pipeline: Pipeline, pixels: PixelFormat) -> None:
        super().__init__()
        self.pipeline, self.pixels = pipeline, pixels

    def forward(self, values: Tensor) -> tuple[Tensor, ...]:
        with OpaqueResizing():
            masks, tags, maps, present = self.pipeline(self._as_images(values))
        num_values = 1 + self.pipeline.num_classes
        if share := self.pipeline.settings.min_region:
            masks = without_specks(masks, share, num_values)
        in_mask = tags.new_zeros(masks.shape[0], num_values).scatter(1, masks.flatten(1).long(), 1.0)
        return masks, tags, maps, present | (in_mask[:, 1:] > 0)

    def _as_images(self, values: Tensor) -> Tensor:
        pixels = self.pixels
        if pixels.range or pixels.bands:
            bands = torch.tensor(pixels.bands or (1, 2, 3)).expand(3) - 1
            if pixels.bands in (None, (1, 2, 3)):
                bands = bands.mul(torch.sym_min(1, values.shape[1] // 3))  # one band is grey
            values = values.index_select(1, bands)
        if not pixels.range:
            return values
        low, high = pixels.range
        images = ((values.nan_to_num(low).clamp(low, high) - low) * (255 / (high - low)) + 0.5).floor() / 255

        def lie_up_to(top: float) -> Tensor:
            return (values - top / 2).abs().amax(dim=(1, 2, 3), keepdim=True) <= top / 2 + 0.001

        # As floats, only their darkness tells 8-bit values from deeper ones.
        if pixels.brightness and pixels.brightness[0] > 2 * 255:
            images = torch.where(lie_up_to(255), values / 255, images)
        return images if 0 < high < 255 else torch.where(lie_up_to(1), values, images)
