"""The control socket: JSON-RPC 2.0, one message per line."""

import json
import os
import socket
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from muond.errors import Error

Json = dict[str, Any]


class NoDaemon(Error):
    """Nothing listens on the socket, or the daemon went away."""


class Refused(Error):
    """The daemon answered with an error."""

    def __init__(self, error: Json) -> None:
        super().__init__(error["message"])
        self.code: int = error["code"]
        self.data: Any = error.get("data")


class Client:
    """A connection to one muond, for one thread.

    A call that takes over `timeout` seconds raises TimeoutError. The daemon may still carry it out,
    and the connection stays usable.
    """

    def __init__(self, path: str | os.PathLike[str], timeout: float | None = None) -> None:
        self.timeout = timeout
        self._last_id = 0
        self._received = bytearray()
        self._events: deque[Json] = deque()
        self._subscribed = False
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            self._socket.connect(os.fspath(path))
        except OSError as error:
            self.close()
            raise NoDaemon(f"cannot reach muond at {path}: {error.strerror or error}") from error

    @classmethod
    def for_run(cls, run_dir: str | os.PathLike[str], timeout: float | None = None) -> Self:
        """Connect to the daemon that a run's status.json names."""
        path = Path(run_dir, "status.json")
        try:
            address = json.loads(path.read_bytes())["socket"]
        except (OSError, ValueError, KeyError) as error:
            raise NoDaemon(f"{path} names no socket ({error}); has the run started?") from error
        return cls(address, timeout)

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, method: str, /, **params: Any) -> Json:
        """Call any method of the protocol, and return its result."""
        self._last_id += 1
        request = {"jsonrpc": "2.0", "id": self._last_id, "method": method, "params": params}
        self._socket.settimeout(self.timeout)
        try:
            self._socket.sendall(json.dumps(request, allow_nan=False).encode() + b"\n")
        except ConnectionError as error:
            raise NoDaemon(f"muond closed the connection before {method}") from error
        while (message := self._receive()) is not None:
            # A request that could not be read at all is answered with a null id.
            if "error" in message and message.get("id") in (self._last_id, None):
                raise Refused(message["error"])
            if message.get("id") == self._last_id:
                result: Json = message["result"]
                return result
        raise NoDaemon(f"muond closed the connection without answering {method}")

    def status(self) -> Json:
        return self.call("status")

    def pause(self) -> Json:
        """Return when all ranks have stopped."""
        return self.call("pause")

    def resume(self, checkpoint: str | os.PathLike[str] | None = None) -> Json:
        """Go on, from the folder `checkpoint` if one is given."""
        params = {"from": os.path.abspath(checkpoint)} if checkpoint else {}
        return self.call("resume", **params)

    def checkpoint(self) -> Json:
        """Return `step` and `path` when the data is durable."""
        return self.call("checkpoint")

    def stop(self, *, preempt: bool = False) -> Json:
        return self.call("stop", preempt=preempt)

    def events(self) -> Iterator[Json]:
        """Subscribe now, and yield events until the daemon ends. Calls in between lose none.

        Each has a `kind` and a `sequence` number, in which a gap shows that some were dropped.
        """
        if not self._subscribed:
            self.call("subscribe")
            self._subscribed = True
        return self._wait_for_events()

    def _wait_for_events(self) -> Iterator[Json]:
        while True:
            while self._events:
                yield self._events.popleft()
            self._socket.settimeout(None)
            if self._receive() is None:
                return

    def _receive(self) -> Json | None:
        """The next message, which is also queued if it is an event. None at the end."""
        while (end := self._received.find(b"\n")) < 0:
            try:
                data = self._socket.recv(1 << 16)
            except ConnectionResetError:
                return None
            if not data:
                return None
            self._received += data
        line = self._received[:end]
        del self._received[: end + 1]
        message: Json = json.loads(line)
        if message.get("method") == "event":
            self._events.append(message["params"])
        return message
