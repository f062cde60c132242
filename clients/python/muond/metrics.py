"""Reads a run's metrics.jsonl while it grows, and while restores replace it."""

import json
import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from muond.errors import Error

Row = dict[str, Any]


class Rewind(NamedTuple):
    """The rows from this step on are no longer part of the run."""

    step: int


class Follower:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file: IO[bytes] | None = None
        self.position = 0  # in rows
        self.steps, self.hashes = array("q"), array("q")  # of the rows yielded so far

    def close(self) -> None:
        if self.file:
            self.file.close()

    def poll(self) -> Iterator[Row | Rewind]:
        """Yield what has changed since the last call. A line that is half written waits."""
        file = self._current_file()
        if not file:
            return
        while (line := file.readline()).endswith(b"\n"):
            if self.position == len(self.hashes) or self.hashes[self.position] != hash(line):
                row = self._parse(line)
                yield from self._forget_the_rest()
                self.steps.append(row["step"])
                self.hashes.append(hash(line))
                yield row
            self.position += 1
        file.seek(-len(line), os.SEEK_CUR)
        yield from self._forget_the_rest()

    def _current_file(self) -> IO[bytes] | None:
        """Opening it anew also makes a network file system show what another node wrote."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return None
        found = os.fstat(file.fileno())
        if self.file and self._is_continued_by(self.file, found):
            file.seek(self.file.tell())
        else:
            self.position = 0
        self.close()
        self.file = file  # while it is open, no other file gets its inode
        return file

    @staticmethod
    def _is_continued_by(file: IO[bytes], found: os.stat_result) -> bool:
        try:
            return os.path.samestat(os.fstat(file.fileno()), found) and found.st_size >= file.tell()
        except OSError:  # another node replaced it, and the handle is stale
            return False

    def _forget_the_rest(self) -> Iterator[Rewind]:
        if self.position < len(self.steps):
            step = self.steps[self.position]
            del self.steps[self.position :], self.hashes[self.position :]
            yield Rewind(step)

    def _parse(self, line: bytes) -> Row:
        try:
            row: Row = json.loads(line)
            if isinstance(row["step"], int):
                return row
        except (ValueError, KeyError, TypeError):
            pass
        raise Error(f"{self.path}: line {self.position + 1} is not a step's record")


def scalars(row: Row) -> dict[str, float]:
    """The numbers worth a curve. muond writes null for one that is not finite."""
    return {
        name: float("nan" if value is None else value)
        for name, value in row.items()
        if name not in ("step", "time") and isinstance(value, int | float | None)
    }
