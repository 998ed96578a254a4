"""`absorb_specks` in ONNX's standard operators. As there, regions are joined from runs of pixels."""

import functools
from typing import Any

import numpy as np
import onnx
from onnxscript import INT64, script
from onnxscript import opset18 as op

from wsseg.data import IGNORED

Value = Any  # a tensor in the graph

_INT, _DOUBLE = onnx.TensorProto.INT64, onnx.TensorProto.DOUBLE


def absorb_specks(masks: Value, share: float, num_values: int) -> Value:
    """uint8 masks (N, H, W) of values below `num_values`. Regions under `share` of an image are specks."""
    pixels = op.Cast(op.ReduceProd(op.Shape(masks, start=1)), to=_DOUBLE)
    least = op.Ceil(op.Mul(pixels, op.Constant(value=onnx.numpy_helper.from_array(np.array(share)))))
    # With a border of ignored pixels, all images lie on one line, and a neighbour is an offset.
    padded = op.Pad(op.Cast(masks, to=_INT), [0, 1, 1, 0, 1, 1], IGNORED)
    values, row = op.Reshape(padded, [-1]), op.Shape(padded, start=2)

    regions, areas = _regions(values, row)
    is_small = op.And(op.Gather(op.Less(areas, op.Cast(least, to=_INT)), regions), op.Less(values, IGNORED))
    specks, speck_areas = _regions(op.Where(is_small, 0, op.Expand(IGNORED, op.Shape(values))), row)
    # The border joins the list: some runtimes cannot take an empty one.
    inside = op.Squeeze(op.NonZero(op.Or(is_small, op.Equal(regions, op.Gather(regions, 0)))), [0])
    own = op.Gather(specks, inside)

    def votes(places: Value, counted: Value) -> Value:
        """(specks, num_values): how often each value lies at `places`, one for each pixel of `inside`."""
        value = _at(values, places)
        counted = op.Cast(op.And(counted, op.Less(value, IGNORED)), to=_INT)
        cells = op.Add(op.Mul(own, num_values), op.Mul(value, counted))
        empty = op.Expand(0, op.Mul(op.Shape(speck_areas), num_values))
        return op.Reshape(op.ScatterElements(empty, cells, counted, reduction="add"), [-1, num_values])

    steps, sides = [op.Neg(row), row, op.Constant(value_ints=[-1]), op.Constant(value_ints=[1])], []
    for number, step in enumerate(steps):
        rim = op.Add(inside, step)
        is_new = op.Not(_at(is_small, rim))
        for earlier in steps[:number]:  # a pixel that touches a speck on several sides has one vote
            is_new = op.And(is_new, op.Not(op.Equal(_at(specks, op.Sub(rim, earlier)), own)))
        sides.append(votes(rim, is_new))
    around = functools.reduce(op.Add, sides)
    counts = op.Where(op.Greater(op.ReduceMax(around, [1]), 0), around, votes(inside, _at(is_small, inside)))
    winners = op.ArgMax(op.Cast(counts, to=onnx.TensorProto.FLOAT), axis=1, keepdims=0)
    cleaned = op.Reshape(op.ScatterElements(values, inside, op.Gather(winners, own)), op.Shape(padded))
    return op.Cast(op.Slice(cleaned, [1, 1], [-1, -1], [1, 2]), to=onnx.TensorProto.UINT8)


def _regions(values: Value, row: Value) -> tuple[Value, Value]:
    """Each pixel's region, and the areas by those numbers. Only regions of 0 are not joined at corners."""
    is_start = op.Not(op.Equal(values, op.Pad(op.Slice(values, [0], [-1]), [1, 0], -1)))
    runs = op.Sub(op.CumSum(op.Cast(is_start, to=_INT), 0), 1)  # each pixel's
    starts = op.Squeeze(op.NonZero(is_start), [0])
    own, value = op.Gather(runs, starts), op.Gather(values, starts)

    # Of two runs that touch, one has its first pixel above or below the other, or at its corner.
    touched = []
    for step in (op.Neg(row), row):
        for is_corner in (0, 1):
            places = op.Sub(op.Add(starts, step), is_corner)
            joins = op.And(op.Equal(_at(values, places), value), op.GreaterOrEqual(value, is_corner))
            touched.append(op.Where(joins, _at(runs, places), own))
    roots = _connected(own, op.Concat(*[own] * 4, axis=0), op.Concat(*touched, axis=0))
    lengths = op.Sub(op.Concat(op.Slice(starts, [1], op.Shape(starts)), op.Shape(values), axis=0), starts)
    return op.Gather(roots, runs), op.ScatterElements(op.Mul(own, 0), roots, lengths, reduction="add")


@script()
def _connected(roots: INT64[None], first: INT64[None], second: INT64[None]) -> INT64[None]:  # type: ignore[type-arg, valid-type]
    """For nodes 0, 1, ... and edges from `first` to `second`: the lowest node that each is connected to."""
    is_changing = op.GreaterOrEqual(op.ReduceMin(roots, keepdims=0), 0)
    while is_changing:
        one = op.Gather(roots, first)
        other = op.Gather(roots, second)
        joined = op.ScatterElements(roots, op.Max(one, other), op.Min(one, other), reduction="min")
        joined = op.Gather(joined, joined)
        is_changing = op.Greater(op.ReduceMax(op.Cast(op.Sub(roots, joined), to=_INT), keepdims=0), 0)
        roots = joined
    return roots


def _at(line: Value, places: Value) -> Value:
    return op.Gather(line, op.Min(op.Max(places, 0), op.Sub(op.Shape(line), 1)))
