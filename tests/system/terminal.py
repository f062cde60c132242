"""A real terminal, by way of a tmux server of its own."""

import os
import subprocess
import tempfile
from collections.abc import Sequence

from harness import wait_for


class Terminal:
    def __init__(self, command: Sequence[object], **environment: str) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.environment = os.environ | {"LC_ALL": "C.UTF-8"}
        self.environment.pop("NO_COLOR", None)
        words = ["env", *(f"{name}={value}" for name, value in environment.items()), *command]
        shell = ["sh", "-c", '"$@"; printf "exit status $?"; read -r line', "sh"]
        self.tmux(
            *("set", "-g", "status", "off", ";"),
            *("new-session", "-d", "-x", 80, "-y", 24, *shell, *words),
        )

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        self.tmux("kill-server")
        self.folder.cleanup()

    def tmux(self, *words: object) -> str:
        command = ["tmux", "-S", f"{self.folder.name}/tmux", "-f", os.devnull, *map(str, words)]
        return subprocess.check_output(command, encoding="utf-8", env=self.environment)

    def screen(self, *flags: str) -> str:
        return self.tmux("capture-pane", "-p", *flags)

    def wait_for(self, *texts: str) -> str:
        """Return the first screen that shows them all."""

        def showing() -> str:
            screen = self.screen()
            return screen if all(text in screen for text in texts) else ""

        return str(wait_for(showing, f"{texts} on the terminal"))
