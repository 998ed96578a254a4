"""A stand-in for CUDA graphs on the CPU: a replay runs the same ops on the same tensors, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from wsseg.training import graph


class Tape(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self._calls, self._has_just_run = [], True

    def __torch_dispatch__(self, op, _types, arguments=(), keywords=None):
        result = op(*arguments, **(keywords or {}))
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            # Aliases, whose shapes stay as they are now.
            call = tree_map_only(torch.Tensor, lambda each: each.data, (arguments, keywords or {}, result))
            self._calls.append((op, *call))
        return result

    def replay(self):
        Tape.replays += 1
        if self._has_just_run:  # Unlike a GPU's, this recording has also done the work.
            self._has_just_run = False
            return
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, arguments, keywords, recorded in self._calls:
                results = op(*arguments, **keywords)
                for result in tree_leaves(results):
                    if isinstance(result, torch.ScriptObject):  # a message to the other ranks
                        torch.distributed.Work.unbox(result).wait()
                for target, result in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                    if torch.is_tensor(result):
                        target.copy_(result)
                    elif isinstance(result, bool | int | float):
                        assert result == target, f"The step reads a value that changes, with {op}."


class TapeRecorder:
    """As `wsseg.ops.recording.Recorder`, for a function of one dict of tensors."""

    def __init__(self, function, empty_cache):
        self._function = function
        self.clear()

    def clear(self):
        self._is_warm, self._tape = False, None

    def __call__(self, inputs):
        if not self._is_warm:
            self._is_warm = True
            return self._function(inputs)
        if self._tape is None:
            self._inputs, self._tape = {name: value.clone() for name, value in inputs.items()}, Tape()
            with self._tape:
                self._outputs = self._function(self._inputs)
        for name, value in inputs.items():
            self._inputs[name].copy_(value)
        self._tape.replay()
        return self._outputs


def use_tapes(patch):
    patch.setattr(graph, "Recorder", TapeRecorder)
    patch.setattr(graph, "backend_for", lambda _: "cuda")
    patch.setattr(Tape, "replays", 0)
