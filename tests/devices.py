"""Stand-ins for a GPU, which refuse what it would."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors_among(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


class OneDevice(TorchDispatchMode):
    """For the device `meta`: refuses tensors of two devices in one operation, bar copies and CPU scalars."""

    def __init__(self):
        super().__init__()
        self.seen, self.copies = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = {t.device.type for t in tensors_among(args, kwargs) if t.dim() or t.device.type != "cpu"}
        if len(given) > 1 and func is not torch.ops.aten.copy_.default:
            raise RuntimeError(f"mixed devices in {func}")
        self.seen |= {str(func)} if "meta" in given else set()
        result = func(*args, **(kwargs or {}))
        self.copies += "cpu" in given and any(tensor.is_meta for tensor in tensors_among(result))
        return result


class OtherDevice(TorchFunctionMode):
    """A meta tensor has no values, so it cannot decode text. Here the values stay on the CPU, and memory that was put
    on `device` is only marked as being there."""

    device = torch.device("cpu", 1)
    MAY_MIX = ("copy_", "_has_compatible_shallow_copy_type", "__set__", "to", "type_as")

    def __init__(self):
        super().__init__()
        self.seen = set()

    @staticmethod
    def holds(tensor):
        return hasattr(tensor.untyped_storage(), "elsewhere")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        given = tensors_among(args, kwargs)
        there = any(map(self.holds, given))
        if there and getattr(func, "__self__", None) is torch.Tensor.device:
            return self.device
        if there and name in ("numpy", "__array__"):
            raise RuntimeError("a tensor on the device was read as an array")
        operands = [args[0], *tensors_among(args[2:])] if name in ("__getitem__", "__setitem__") else given
        if there and name not in self.MAY_MIX and any(t.dim() and not self.holds(t) for t in operands):
            raise RuntimeError(f"mixed devices in {name}")
        places = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.device)]
        bound = places[0] == self.device if places else there and name != "cpu"
        result = func(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor") and given and bound != self.holds(given[0]):
            result = result.clone()
        if bound and name not in ("copy_", "__setitem__"):
            self.seen.add(name)
            for tensor in tensors_among(result):
                tensor.untyped_storage().elsewhere = True
        return result
