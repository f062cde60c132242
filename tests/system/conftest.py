import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("harness", "machines")
from harness import Run, make_text  # noqa: E402
from machines import Network, require_machines  # noqa: E402


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """Makes runs from the harness's config and some changed keys, and ends their daemons."""
    (tmp_path / "train.txt").write_text(make_text(20000, seed=1))
    (tmp_path / "val.txt").write_text(make_text(400, seed=2))
    sockets = tempfile.mkdtemp()  # short, as a socket's path must be
    monkeypatch.setenv("XDG_RUNTIME_DIR", sockets)
    runs = []

    def make(keys=None):
        runs.append(Run(tmp_path, f"run{len(runs)}", keys or {}))
        return runs[-1]

    yield make
    for run in runs:
        for daemon in run.daemons:
            daemon.kill()
    shutil.rmtree(sockets)


@pytest.fixture
def network(tmp_path):
    """Boots machines that share the test's folder."""
    require_machines()
    made = Network(tmp_path)
    yield made
    made.close()
