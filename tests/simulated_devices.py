"""Accelerators simulated on the CPU, to count transfers and to catch operations that mix devices without a GPU.

A tensor's simulated device is a tag on its storage, so views, parameters and autograd work as usual.
"""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HOST, FIRST_DEVICE, SECOND_DEVICE = torch.device("cpu"), torch.device("cpu", 1), torch.device("cpu", 2)
# On CUDA, these wait for the device.
SYNCHRONIZING = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "bincount", "unique"}
# These accept tensors on different devices.
MIXING_PREFIXES = ("copy_", "data", "grad", "_has_compatible", "_foreach", "_fused", "view_as", "expand_as")


def get_device(tensor):
    return getattr(tensor.untyped_storage(), "simulated_device", HOST)


def find_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class SimulatedDevices(TorchFunctionMode):
    """Inside a `with` block, `.to(FIRST_DEVICE)` moves a tensor, and `transfer_count` counts copies and waits."""

    transfer_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, is_property = kwargs or {}, function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_property else function.__name__
        inputs = find_tensors(args[:1] if name == "__deepcopy__" else (args, kwargs))
        devices = {get_device(tensor) for tensor in inputs if tensor.ndim or get_device(tensor) != HOST}
        if is_property and name in ("device", "is_cpu"):
            return get_device(args[0]) if name == "device" else get_device(args[0]) == HOST
        if name in ("to", "cpu"):
            return self._move_tensor(function(*args, **kwargs), name, args, kwargs)
        if name in ("__getitem__", "__setitem__") and get_device(args[0]) != HOST:
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            self.transfer_count += sum(map(self._needs_transfer, indices))
            devices.discard(HOST)
        if name.startswith(MIXING_PREFIXES):
            self.transfer_count += name == "copy_" and len(devices) > 1
            devices = {get_device(inputs[0])}
        if len(devices) > 1:
            raise RuntimeError(f"{name} got tensors on several devices: {devices}")
        device = torch.device(kwargs.get("device") or next(iter(devices), HOST))
        if device != HOST:
            if name in ("numpy", "__array__"):
                raise TypeError(f"A tensor on {device} cannot be converted to NumPy.")
            self.transfer_count += name in SYNCHRONIZING or name in ("tensor", "as_tensor")
        result = function(*args, **kwargs)
        for tensor in find_tensors(result) if not name.startswith(("_foreach", "_fused")) else ():
            tensor.untyped_storage().simulated_device = device
        return result

    def _move_tensor(self, result, name, args, kwargs):
        source = target = get_device(args[0])
        for argument in [HOST] if name == "cpu" else [*args[1:], kwargs.get("device")]:
            if isinstance(argument, torch.Tensor | torch.device | str):
                target = get_device(argument) if isinstance(argument, torch.Tensor) else torch.device(argument)
        if target == source and result.dtype == args[0].dtype:
            return args[0]
        self.transfer_count += target != source
        result = result.clone()
        result.untyped_storage().simulated_device = target
        return result

    @staticmethod
    def _needs_transfer(index):
        if isinstance(index, torch.Tensor):
            return get_device(index) == HOST or index.dtype == torch.bool
        return isinstance(index, list | range | np.ndarray)
