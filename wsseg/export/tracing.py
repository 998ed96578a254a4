"""A predictor's `Pipeline` as an ONNX graph.

Tracing is slow, so what repeats is traced once: the network, which runs at each scale, and a transformer's
block. Stand-ins hold their places in the graph around them, and are then replaced by their nodes.
"""

import copy
import gc
import logging
import warnings
from collections.abc import Mapping, Sequence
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
from wsseg.inference.views import Shape
from wsseg.models import Network
from wsseg.nn import revert_batchnorm
from wsseg.workers import CAN_FORK, Workers, available_cores

_OPSET = 18
_IR_VERSION = 8  # the oldest that holds this opset, for the sake of older runtimes
_DOMAIN = "wsseg"


def trace_parts(predictor: Predictor, dtype: torch.dtype) -> tuple[ir.Model, ir.Model]:
    """What `join` takes: the pipeline, and the network from float32 `views` (N, 3, H, W) to its logits."""
    network = _plain_copy(predictor.network, dtype)
    weights = [block.state_dict(prefix="block.") for block in _repeated_blocks(network)]

    def run(is_network: bool) -> onnx.ModelProto:
        gc.disable()  # also in a worker: a trace makes millions of objects, and little garbage
        shape = only_view_shape(predictor)
        return ir.to_proto(
            _trace_network(network, dtype, shape) if is_network else _trace_pipeline(predictor)
        )

    # A trace keeps one core busy, and cannot share its process with another.
    count = 2 if CAN_FORK and available_cores() > 1 else 0
    with Workers(count, forked=[run]) as workers:
        inner, around = map(ir.from_proto, workers.map(run, (True, False)))
    if weights:
        both, inputs, outputs = inner.graph, inner.graph.inputs, inner.graph.outputs
        inner.graph = ir.convenience.extract(both, inputs[:1], outputs[:2])
        _inline(inner, "Block", ir.convenience.extract(both, inputs[1:], outputs[2:]), weights)
    return around, _folded(inner)


def only_view_shape(predictor: Predictor) -> Shape | None:
    """The shape in which the network sees every image, if there is just one."""
    scale, *others = predictor.settings.scales
    return predictor.pipeline.view_shape((1, 1), scale) if predictor.settings.stretch and not others else None


def _plain_copy(network: Network, dtype: torch.dtype) -> Network:
    """With layers of `dtype` that ONNX knows. In float32, it shares the parameters."""
    shared = {
        id(each): nn.Parameter(each.detach().to(dtype), requires_grad=False) for each in network.parameters()
    }
    return revert_batchnorm(copy.deepcopy(network, shared)).requires_grad_(False).to(dtype).eval()


def _trace_network(network: Network, dtype: torch.dtype, shape: Shape | None) -> ir.Model:
    """For views of `shape`, or of any, which takes twice as long. `network` is used up.

    Of repeated blocks the first is traced beside the rest, with an input and an output of its own.
    """
    # Sizes that are equal or 1 would be taken for constants, and so would a top-k pooling of one pixel.
    views = torch.empty(2, 3, *shape or (17 * network.size_multiple, 23 * network.size_multiple))
    module: nn.Module = _InPrecision(network, dtype)
    examples = [(views, [0] if shape else [0, 2, 3])]
    if blocks := _repeated_blocks(network):
        module = _BesideBlock(module, blocks[0])
        examples.append((torch.empty(3, 19, network.backbone.channels, dtype=dtype), [0, 1]))
    for number in range(len(blocks)):
        blocks[number] = _BlockStandIn()
    return trace(module, *examples, input_names=["views"])


def _trace_pipeline(predictor: Predictor) -> ir.Model:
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
    model = trace(_WholeModel(pipeline, pixels), (images, (0, 2, 3) if is_rgb else range(4)), **names)
    model = _folded(model)
    for value, (dtype, shape, meaning) in zip(
        [*model.graph.inputs, *model.graph.outputs], ends.values(), strict=True
    ):
        value.dtype, value.shape, value.doc_string = dtype, ir.Shape(shape), meaning
    return model


def join(pipeline: ir.Model, network: ir.Model, metadata: Mapping[str, str]) -> onnx.ModelProto:
    """The whole model, with the network's weights stored once. Both parts are used up."""
    _inline(pipeline, "Network", network.graph)
    pipeline.metadata_props.update(metadata)
    pipeline.ir_version, pipeline.producer_name = _IR_VERSION, "wsseg"
    pipeline.graph.metadata_props.clear()
    for node in ir.traversal.RecursiveGraphIterator(pipeline.graph):
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
    model = ir.to_proto(pipeline)
    del model.graph.value_info[:]  # those of the stand-ins do not hold
    return model


def trace(module: nn.Module, *examples: tuple[Tensor, Sequence[int]], **options: Any) -> ir.Model:
    """Each input has an example, with those of its axes that may have any size."""
    # The exporter warns about its own internals, on which a user cannot act.
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                tuple(example for example, _ in examples),
                dynamic_shapes=[dict.fromkeys(free, torch.export.Dim.DYNAMIC) for _, free in examples],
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


def _inline(model: ir.Model, name: str, body: ir.Graph, weights: Sequence[Mapping[str, Tensor]] = ()) -> None:
    """Put the nodes of `body` in the place of each stand-in of that `name`.

    They share its weights, but for those that `weights` has for each of them.
    """
    calls = [node for node in model.graph if (node.domain, node.op_type) == (_DOMAIN, name)]
    for key in list(body.initializers):
        inner = body.initializers.pop(key)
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
        body.inputs.append(inner)
    function = ir.Function(_DOMAIN, name, graph=body, attributes=[])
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


class _BesideBlock(nn.Module):
    """Two traces for the fixed cost of one."""

    def __init__(self, rest: nn.Module, block: nn.Module) -> None:
        super().__init__()
        self.rest, self.block = rest, block

    def forward(self, views: Tensor, tokens: Tensor) -> list[Tensor]:
        return [*self.rest(views), self.block(tokens)]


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
