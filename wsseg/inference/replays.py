"""The network as CUDA graphs, for a long stream of images: launching its kernels outlasts running them."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from wsseg.config.inference import InferenceSettings
from wsseg.inference.pipeline import Pipeline
from wsseg.models import Network
from wsseg.models.dinov2 import Dinov2
from wsseg.models.resnet import ResNet
from wsseg.ops.kernels.backend import uses_kernels

_BATCHES_BEFORE_RECORDING = 1  # of one shape; recording one costs less than launching two


def can_replay(network: Network) -> bool:
    """Another's backbone, or a reference op, may wait for the GPU, or choose its path by the values."""
    is_ours = type(getattr(network, "backbone", None)) in (Dinov2, ResNet)
    return is_ours and uses_kernels(next(network.parameters()))


class ReplayedPipeline(Pipeline):
    """Records `look` for each shape that keeps coming. The weights must stay in their place meanwhile."""

    def __init__(self, network: Network, settings: InferenceSettings) -> None:
        super().__init__(network, settings)
        self._stream = torch.cuda.Stream(next(network.parameters()).device)
        self._memory = torch.cuda.graph_pool_handle()  # shared, as outputs are copied at once
        self._met: Counter[torch.Size] = Counter()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, tuple[Tensor, Tensor]]] = {}

    def look(self, views: Tensor) -> tuple[Tensor, Tensor]:
        self._met[views.shape] += 1
        if self._met[views.shape] <= _BATCHES_BEFORE_RECORDING:
            return super().look(views)
        with torch.cuda.device(views.device):
            if views.shape not in self._graphs:
                self._record(views.clone())
            graph, inputs, (logits, tags) = self._graphs[views.shape]
            inputs.copy_(views)
            graph.replay()
        return logits.clone(), tags.clone()

    def _record(self, inputs: Tensor) -> None:
        """Not `torch.cuda.graph`, which would wait for the GPU and give back all cached memory."""
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        # Cached casts of the weights would be freed under the graph.
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.cuda.stream(self._stream), uncached:
            if not self._graphs:
                super().look(inputs)  # libraries set up their workspaces for this stream
            graph.capture_begin(self._memory, capture_error_mode="relaxed")
            try:
                self._graphs[inputs.shape] = graph, inputs, super().look(inputs)
            finally:
                graph.capture_end()
        usual.wait_stream(self._stream)
