"""Reads a checkpoint through the engine, which checks every byte, into PyTorch's own memory."""

import os
from typing import Any

from muond.errors import require
from muond.torch.library import DTYPES, PlaceFunction, checked, library


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `state_dict` in a checkpoint, or in the newest of a run, on the CPU.

    The parameters are the fp32 master weights, or their tail average if the run keeps one. The
    buffers have their own dtypes.
    """
    torch = require("torch", "torch")
    tensors: dict[str, Any] = {}
    failures: list[BaseException] = []

    def place(name: bytes, dtype: int, dimensions: int, shape: Any, _context: None) -> int | None:
        try:
            if failures:
                return None
            kind = getattr(torch, DTYPES[dtype])
            tensors[name.decode()] = torch.empty(shape[:dimensions], dtype=kind, device="cpu")
            return int(tensors[name.decode()].data_ptr())
        except BaseException as error:  # ctypes would only print it
            failures.append(error)
            return None

    status = library().muon_load(os.fsencode(path), PlaceFunction(place), None)
    if failures:
        raise failures[0]
    checked(status)
    return tensors
