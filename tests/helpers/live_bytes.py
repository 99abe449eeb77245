"""Measures the memory of torch's tensors on a CPU or the meta device, which have no allocator that counts."""

import weakref

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """`peak` is the most bytes that the tensors made within this context have held at once."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = [leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for storage in [tensor.untyped_storage() for tensor in self.counted(result)]:
            if not any(storage is other for other in given):
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def counted(self, result):
        return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]

    def add(self, nbytes):
        self.now += nbytes
        self.peak = max(self.peak, self.now)
