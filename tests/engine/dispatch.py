"""Recording the tensor operations and allocations of a block of code."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SYNCHRONIZING_OPERATIONS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select"}


class OperationRecorder(TorchDispatchMode):
    """Tracks the tensors that operations allocate, and the operations that wait for a device."""

    def __init__(self):
        super().__init__()
        self.synchronizing_operations = []
        self.operation_count = self.largest_bytes = self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.operation_count += 1
        if operation.overloadpacket.__name__ in SYNCHRONIZING_OPERATIONS:
            self.synchronizing_operations.append(operation)
        input_storages = get_storages((args, kwargs))
        for key, storage in get_storages(result).items():
            if key not in input_storages:
                self.largest_bytes = max(self.largest_bytes, storage.nbytes())
                self.add_bytes(storage.nbytes())
                weakref.finalize(storage, self.add_bytes, -storage.nbytes())
        return result

    def add_bytes(self, byte_count):
        self.live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def get_storages(tree):
    storages = [leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]
    return {storage._cdata: storage for storage in storages}
