"""A traced network in eight bits, by onnxruntime's quantisation."""

import logging
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxscript.optimizer
from onnxruntime import quantization
from onnxscript import ir
from torch import Tensor

_LEAST_WEIGHTS = 4096  # smaller layers save nothing
# Weights keep seven bits: with eight, the sums overflow on x86 processors that lack VNNI.
_OPTIONS = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}


def quantised(model: ir.Model, views: Iterable[Tensor]) -> ir.Model:
    """The network with its large layers in int8. `views` (1, 3, H, W) show what values its convolutions meet.

    A transformer's linear layers get their ranges at run time instead, as its outliers defy fixed ones.
    """
    onnxscript.optimizer.optimize(model)  # folds the norms into the convolutions
    network = ir.to_proto(model)
    shapes = {weight.name: weight.dims for weight in network.graph.initializer}
    # Depthwise and first layers have few inputs each, so they lose most and save least.
    sizes = {
        node.name: (node.op_type, math.prod(shape))
        for node in network.graph.node
        if node.op_type in ("Conv", "MatMul")
        and math.prod(shape := shapes.get(node.input[1], [0])) >= _LEAST_WEIGHTS
        and shape[1] > 3
    }
    kind = max(("Conv", "MatMul"), key=lambda kind: sum(size for its, size in sizes.values() if its == kind))
    chosen = {"op_types_to_quantize": [kind], "nodes_to_quantize": list(sizes), **_OPTIONS}
    logging.disable(logging.WARNING)  # advice on a preprocessing that the trace has done already
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            onnx.save(network, source)
            if kind == "MatMul":
                quantization.quantize_dynamic(source, result, **chosen)
            else:
                feeds = ({"views": view.numpy()} for view in views)
                reader = SimpleNamespace(get_next=lambda: next(feeds, None))
                quantization.quantize_static(
                    source, result, reader, activation_type=quantization.QuantType.QUInt8, **chosen
                )
            return ir.from_proto(onnx.load(result))
    finally:
        logging.disable(logging.NOTSET)
