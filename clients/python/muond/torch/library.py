"""Finds libmuon, and gives ctypes the declarations of muon.h."""

import ctypes
import enum
import functools
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any, TypeVar

from muond.errors import Error

SONAME = "libmuon.so.0"
PACKAGE = Path(__file__).resolve().parent
# What the package's build left in place of the library, if it could not make one.
BUILD_FAILURE = PACKAGE / "lib/not-built.txt"
SYSTEM_PACKAGES = (
    "build-essential cmake ninja-build pkg-config openmpi-bin libopenmpi-dev libuv1-dev "
    "libjansson-dev libxxhash-dev libhwloc-dev libsodium-dev libcurl4-openssl-dev libexpat1-dev "
    "ca-certificates"
)

# PyTorch's names for them, in the order of muon_dtype.
DTYPES = (
    *("float32", "bfloat16", "float16", "float64", "complex64", "complex128"),
    *("int8", "int16", "int32", "int64", "uint8", "bool"),
)

Role = enum.IntEnum("Role", ["MATRIX", "STACK", "TABLE", "VECTOR", "BUFFER"], start=0)
Split = enum.IntEnum("Split", ["TRAINING", "VALIDATION"], start=0)
Property = enum.IntEnum("Property", ["SIZE", "SEED", "THREADS", "DTYPE"], start=0)

LossFunction = CFUNCTYPE(c_double, c_void_p, c_void_p)
PlaceFunction = CFUNCTYPE(c_void_p, c_char_p, c_int, c_int, POINTER(c_int64), c_void_p)

# The result's type, and then those of the arguments.
SIGNATURES: dict[str, list[Any]] = {
    "muon_error": [c_char_p],
    "muon_model_create": [c_void_p, c_char_p, c_char_p],
    "muon_model_destroy": [None, c_void_p],
    "muon_model_add": [c_void_p, c_void_p, c_char_p, *[c_int] * 3, POINTER(c_int64), c_void_p],
    "muon_tensor_freeze": [None, c_void_p],
    "muon_model_set_loss": [c_int, c_void_p, c_int, c_int64, LossFunction, c_void_p],
    "muon_run": [c_int, c_void_p, c_int, POINTER(c_char_p)],
    "muon_batch_get": [c_int64, c_void_p, c_int],
    "muon_batch_indices": [POINTER(c_int64), c_void_p],
    "muon_batch_scale": [c_double, c_void_p],
    "muon_batch_set_gradient": [None, c_void_p, c_void_p, c_void_p],
    "muon_batch_fail": [None, c_void_p, c_char_p],
    "muon_load": [c_int, c_char_p, PlaceFunction, c_void_p],
}


def locate() -> str:
    """The one that is named, or the wheel's, or the checkout's, or else the system's."""
    candidates = [PACKAGE / "lib" / SONAME, (PACKAGE / "../../../../build/lib" / SONAME).resolve()]
    found = next((str(path) for path in candidates if path.exists()), SONAME)
    return os.environ.get("MUOND_LIBRARY") or found


def explain(path: str, error: OSError) -> str:
    install = f"on Debian or Ubuntu, run: apt install {SYSTEM_PACKAGES}"
    if path == SONAME and BUILD_FAILURE.exists():
        return (
            "muond.torch was installed without its engine. Install the system's packages, and then "
            f"install it again from muond's source with pip --no-cache-dir; {install}\n"
            f"The reason was that {BUILD_FAILURE.read_text(encoding='utf-8')}"
        )
    if path != SONAME and Path(path).exists():
        return f"{path} lacks a system library ({error}); {install}"
    return (
        f"muond.torch cannot load its engine ({error}); build or install muond, or set "
        "MUOND_LIBRARY to the path of libmuon"
    )


@functools.cache
def library() -> ctypes.CDLL:
    path = locate()
    try:
        muon = ctypes.CDLL(path)
    except OSError as error:
        raise Error(explain(path, error)) from None
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(muon, name)
        function.restype, function.argtypes = result, arguments
    return muon


Result = TypeVar("Result")


def checked(result: Result) -> Result:
    """Raise the library's error if a call has returned NULL or -1."""
    if result in (None, -1):
        raise Error(library().muon_error().decode(errors="replace"))
    return result
