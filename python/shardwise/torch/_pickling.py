"""`torch.load(..., map_location="mesh")`, which moves each storage and points tensors at it."""

from typing import Any

import torch

from shardwise.torch._dispatch import handles, unsupported
from shardwise.torch._lowerings.operands import aten
from shardwise.torch._tensor import DEVICE_TYPE, MeshTensor, become

_PRIORITY = 5  # before PyTorch's own, which would allocate memory on the device


def _moved(storage: Any, location: str) -> torch.UntypedStorage | None:
    if location.partition(":")[0] != DEVICE_TYPE:
        return None
    empty = torch.empty(storage.nbytes(), dtype=torch.uint8, device=location).untyped_storage()
    empty.__dict__["loaded"] = storage
    return empty


@handles(aten.set_.source_Storage_storage_offset)
def _point_at(x: MeshTensor, storage: torch.UntypedStorage, *place: int) -> MeshTensor:
    if "loaded" not in storage.__dict__:
        raise unsupported(aten.set_.source_Storage_storage_offset)
    host = torch.empty(0, dtype=x.dtype, device="cpu").set_(storage.__dict__["loaded"], *place)
    moved = host.to(x.device)
    assert isinstance(moved, MeshTensor)
    become(x, moved._mesh_storage, moved._geometry)
    return x


def register() -> None:
    torch.serialization.register_package(_PRIORITY, lambda storage: None, _moved)
