"""ONNX forms of the operators that the exporter lacks, or writes in a way that some runtimes get wrong."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx import TensorProto
from onnxscript import opset18 as op
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from wsseg.export import specks
from wsseg.inference.regions import absorb_specks

Value = Any  # a tensor in the graph

_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_END = 2**62  # as a slice's end: past any size


@torch.library.custom_op("wsseg::without_specks", mutates_args=())
def without_specks(masks: Tensor, share: float, num_values: int) -> Tensor:
    """`absorb_specks` on masks (N, H, W), as an operator, which a trace does not look into."""
    return torch.from_numpy(np.stack([absorb_specks(mask, share * mask.size) for mask in masks.numpy()]))


without_specks.register_fake(lambda masks, *_: torch.empty_like(masks))


@torch.library.custom_op("wsseg::resize", mutates_args=())
def _resize(planes: Tensor, size: Sequence[int], mode: str) -> Tensor:
    return F.interpolate(planes, size, mode=mode).contiguous()


_resize.register_fake(lambda planes, size, mode: planes.new_empty((*planes.shape[:2], *size)))


class OpaqueResizing(TorchFunctionMode):
    """Within this, a trace takes a plain resize as one step. Working out their insides takes it seconds."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {
            key: value for key, value in (kwargs or {}).items() if value is not None and value is not False
        }
        if function is F.interpolate and given.keys() == {"size", "mode"} and given["mode"] in _MODES:
            return _resize(args[0], _pair(given["size"]), given["mode"])
        return function(*args, **kwargs or {})


def translations() -> dict[Any, Callable[..., Value]]:
    return {
        torch.ops.wsseg.resize.default: _plain_resize,
        torch.ops.wsseg.without_specks.default: specks.absorb_specks,
        torch.ops.wsseg.refine_masks.default: _refine_masks,
        torch.ops.aten._upsample_bilinear2d_aa.default: _antialiased(_triangle, radius=1),
        torch.ops.aten._upsample_bicubic2d_aa.default: _antialiased(_cubic, radius=2),
    }


def _plain_resize(planes: Value, size: Sequence[Value], mode: str) -> Value:
    sides = (op.Reshape(op.Cast(side, to=TensorProto.INT64), [1]) for side in size)
    return op.Resize(
        planes, None, None, op.Concat(op.Shape(planes, end=2), *sides, axis=0), mode=_MODES[mode]
    )


def _refine_masks(image: Value, masks: Value, iterations: int, dilations: Sequence[int]) -> Value:
    """`wsseg.ops.refine_masks`. On a CPU, its time is that of moving the planes through memory."""
    offsets = [op.Sub(colour, image) for colour in _neighbours(image, dilations)]
    squares = [op.Mul(offset, offset) for offset in offsets]
    count, drift = float(len(offsets)), _total(offsets)
    variance = op.Div(op.Relu(op.Sub(_total(squares), op.Div(op.Mul(drift, drift), count))), count - 1)
    unit = op.Add(op.Mul(op.Sqrt(variance), 0.3), 1e-8)
    scale = op.Reciprocal(op.Mul(op.Mul(unit, unit), -3.0))
    # A product sums the colours ten times as fast as onnxruntime's ReduceSum.
    ones = op.Unsqueeze(op.Constant(value_floats=[1.0] * 3), [0])
    plane = op.Shape(op.Slice(image, [0], [1], [1]))
    colours = [op.Reshape(op.Mul(square, scale), [0, 3, -1]) for square in squares]
    closeness = [op.Reshape(op.MatMul(ones, each), plane) for each in colours]
    closest = functools.reduce(op.Max, closeness)
    # Lower weights change no sum, and would lead to subnormal numbers, which many CPUs multiply slowly.
    weights = [op.Exp(op.Max(op.Sub(value, closest), -30.0)) for value in closeness]
    weight_sum = _total(weights)
    for _ in range(iterations):
        masks = op.Div(_total(list(map(op.Mul, weights, _neighbours(masks, dilations)))), weight_sum)
    return masks


def _total(terms: list[Value]) -> Value:
    """A chain of sums, whose nodes follow all of the terms' nodes.

    In that order, onnxruntime adds each term as soon as it has made it, while it is still in the cache.
    """
    return functools.reduce(op.Add, terms)


def _neighbours(planes: Value, dilations: Sequence[int]) -> list[Value]:
    """`planes` shifted to each of a pixel's neighbours, with coordinates clamped at the border."""
    reach = max(dilations)
    padded = op.Pad(planes, [0, 0, reach, reach] * 2, mode="edge")
    steps = itertools.product(dilations, (-1, 0, 1), (-1, 0, 1))
    shifts = [(row * dilation, column * dilation) for dilation, row, column in steps if row or column]
    return [
        op.Slice(padded, [reach + by for by in shift], [by - reach or _END for by in shift], [2, 3])
        for shift in shifts
    ]


def _antialiased(kernel: Callable[[Value], Value], radius: int) -> Callable[..., Value]:
    """An antialiased `interpolate` without ONNX's, which TensorRT rejects and OpenVINO does not antialias."""

    def resize_rows(planes: Value, count: Value, dtype: int) -> Value:
        """(N, C, H, W) -> (N, C, W, count). Each new row is a weighted sum of the few rows around it."""
        rows, count = (
            op.Cast(op.Squeeze(n), to=TensorProto.FLOAT) for n in (op.Shape(planes, start=2, end=3), count)
        )
        step = op.Div(rows, count)
        width = op.Max(step, 1.0)
        reach = op.Mul(width, float(radius))
        centres = op.Unsqueeze(op.Mul(op.Add(op.Range(0.0, count, 1.0), 0.5), step), [1])
        first = op.Floor(op.Add(op.Sub(centres, reach), 0.5))
        taps = op.Add(first, op.Range(0.0, op.Ceil(op.Add(reach, reach)), 1.0))  # (count, T)
        inside = op.Clip(taps, 0.0, op.Sub(rows, 1.0))
        weights = kernel(op.Abs(op.Div(op.Sub(op.Add(taps, 0.5), centres), width)))
        weights = op.Where(op.Equal(taps, inside), weights, 0.0)
        weights = op.Unsqueeze(op.Div(weights, op.ReduceSum(weights, [1])), [1])
        around = op.Gather(planes, op.Cast(inside, to=TensorProto.INT64), axis=2)  # (N, C, count, T, W)
        return op.Transpose(op.Squeeze(op.MatMul(op.Cast(weights, to=dtype), around), [3]), perm=[0, 1, 3, 2])

    def resize(planes: Value, output_size: Sequence[Value], align_corners: bool, *scales: Any) -> Value:
        return functools.reduce(functools.partial(resize_rows, dtype=planes.dtype), output_size, planes)

    return resize


def _triangle(x: Value) -> Value:
    return op.Relu(op.Sub(1.0, x))


def _cubic(x: Value) -> Value:
    """Keys' kernel with a = -0.5, in factors."""
    near = op.Add(op.Mul(op.Sub(op.Mul(x, 1.5), 2.5), op.Mul(x, x)), 1.0)
    rest = op.Relu(op.Sub(2.0, x))
    return op.Where(op.Less(x, 1.0), near, op.Mul(op.Mul(op.Sub(1.0, x), 0.5), op.Mul(rest, rest)))
