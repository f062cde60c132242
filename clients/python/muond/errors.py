"""The error that this package raises, and imports that may be missing."""

import importlib
from typing import Any


class Error(Exception):
    """A failure that the user can mend. Its text says how."""


def require(module: str, extra: str) -> Any:
    """Import a module that only the package's `extra` installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"this needs {module}, which cannot be imported ({error}); in muond's source, run: "
            f"pip install './clients/python[{extra}]'"
        ) from error
