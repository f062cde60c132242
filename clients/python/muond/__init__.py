"""Python's side of the muond training daemon. The `muontool` command is in `muond.cli`."""

from muond.client import Client, NoDaemon, Refused
from muond.errors import Error

__all__ = ["Client", "Error", "NoDaemon", "Refused"]
