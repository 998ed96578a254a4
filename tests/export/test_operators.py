import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnxscript import ir

from wsseg.export.operators import without_specks
from wsseg.export.tracing import trace

pytestmark = pytest.mark.slow


class Resizes(torch.nn.Module):
    def forward(self, planes):
        return [F.interpolate(planes, (9, 20), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]


class Cleans(torch.nn.Module):
    def forward(self, masks):
        return [without_specks(masks, share, 4) for share in (0.02, 0.2)]


def test_antialiased_resizing_is_pytorchs_without_onnxs_resize():
    model = ir.to_proto(trace(Resizes(), (torch.zeros(2, 3, 31, 41), (0, 2, 3))))
    assert "Resize" not in {node.op_type for node in model.graph.node}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for shape in [(1, 1), (9, 20), (37, 37), (4, 500), (10, 19)]:
        planes = torch.rand(1, 3, *shape, generator=torch.Generator().manual_seed(0))
        found = [torch.from_numpy(values) for values in session.run(None, {"planes": planes.numpy()})]
        torch.testing.assert_close(found, Resizes()(planes), atol=1e-4, rtol=0)


def test_specks_are_absorbed_exactly_as_in_python():
    model = ir.to_proto(trace(Cleans(), (torch.zeros(2, 31, 41, dtype=torch.uint8), (0, 1, 2))))
    session, random = onnxruntime.InferenceSession(model.SerializeToString()), np.random.default_rng(0)
    for _ in range(200):
        shape, odds = (random.integers(1, 4), *random.integers(1, 25, 2)), random.dirichlet([0.5] * 4)
        masks = random.choice(4, shape, p=odds).astype(np.uint8)
        np.testing.assert_array_equal(session.run(None, {"masks": masks}), Cleans()(torch.from_numpy(masks)))
