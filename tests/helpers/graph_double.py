"""A stand-in for CUDA graphs on a CPU. A capture changes no tensor, and a replay uses the memory that was captured."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from halovae.runtime.backends.choice import open_backend


class Graph(TorchDispatchMode):
    replays = 0  # of all graphs

    def __init__(self):
        super().__init__()
        self.steps = []
        self.messages = mock.patch.object(dist, "all_to_all_single", partial(self.note_round, dist.all_to_all_single))

    def capture_begin(self, pool, capture_error_mode):
        self.messages.start()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.messages.stop()

    def note_round(self, all_to_all_single, *args, async_op):
        self.steps.append(partial(all_to_all_single, *args))
        return mock.Mock()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = partial(function, *args, **(kwargs or {}))
        if function._schema.is_mutable:
            self.steps.append(call)
            return (kwargs or {}).get("out", args[0]) if function._schema.returns else None
        result = call()
        tensors = pytree.tree_leaves(result)
        assert all(isinstance(each, torch.Tensor) for each in tensors), f"{function} makes the host wait in a capture"
        if not function.is_view:
            self.steps.append(partial(refill, tensors, call))
        return result

    def replay(self):
        Graph.replays += 1
        for step in self.steps:
            step()


def refill(tensors, call):
    for tensor, new in zip(tensors, pytree.tree_leaves(call()), strict=True):
        tensor.copy_(new)


@contextmanager
def graphs_on_the_cpu():
    """Within the block, `halovae.load` takes `cuda_graphs=True` with the torch backend on the CPU."""

    def open_without_the_check(name, bundle, device, compile, cuda_graphs, memory):
        return open_backend("torch", bundle, device, compile, False, memory)

    Graph.replays = 0
    with (
        mock.patch("halovae.runtime.opening.open_backend", open_without_the_check),
        mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph_pool_handle=object),
    ):
        yield
