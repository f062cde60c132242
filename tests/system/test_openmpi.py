"""Launches through Open MPI 4 and 5, on interfaces that also have IPv6 addresses."""

import json
import os
import random
import re
import shutil
import signal
import subprocess

import pytest
from conda import conda_prefix
from harness import BIN, ENDLESS, TIMEOUT, assert_undisturbed, wait_for
from hosts import GATEWAY, Node, bridged_hosts, cluster_keys
from test_bad_nodes import ranks_on
from test_node import children, rank_of

# Past 56 nodes mpirun once left their list out, at 64 PRRTE begins a tree, and at 128 it refuses.
NODES = int(os.environ.get("MUOND_TEST_NODES", 130))


@pytest.fixture(params=["Debian's", "5"])
def openmpi(request):
    """The variables that choose a version. Both have the same soname."""
    if request.param != "5":
        return {}
    prefix = conda_prefix("openmpi", "5")
    return {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{prefix}/lib"}


def test_a_cluster_loses_its_leader_and_ends_on_the_same_bits(new_run, tmp_path, openmpi):
    keys = ENDLESS | {"train.sum_group": 1}
    with bridged_hosts(3) as hosts:
        cluster = cluster_keys(tmp_path, hosts) | {"checkpoint.every_steps": 10}
        run = new_run(keys | cluster | {"cluster.ranks_per_node": 2})
        a, b, c = (Node(run, host, openmpi) for host in hosts)
        assert c.wait_for_a_step_on(a, b, c)["ranks"] == 6
        assert len(ranks_on(b)) == 2  # or else a fork between them would outlive a kill
        assert children(rank_of(b.daemon)) == ranks_on(b)  # the main thread has forked them
        wait_for(run.names, "a checkpoint")
        a.daemon.process.kill()
        c.wait_for_a_step_on(b, c)
        assert c.ctl("stop")["state"] == "stopped"
        logs = b.daemon.wait() + c.daemon.wait() + a.daemon.log
    assert "invalid value" not in logs
    assert_undisturbed(run, new_run(keys))


def test_one_node_replaces_an_mpirun_that_outlives_its_ranks(new_run, tmp_path, openmpi):
    """It also prints long progress bars, of which the last never gets its newline."""
    path = openmpi.get("PATH", os.environ["PATH"])
    block, length = "\N{FULL BLOCK}", 30_000
    (tmp_path / "bar").write_text(block * length)
    hanging = tmp_path / "bin/mpirun"
    hanging.parent.mkdir()
    hanging.write_text(
        f"""#!/bin/sh
        setpriv --pdeathsig KILL '{shutil.which("mpirun", path=path)}' "$@"
        cat '{tmp_path}/bar'
        cat '{tmp_path}/bar' >&2
        exec sleep infinity
        """
    )
    hanging.chmod(0o755)
    run = new_run(ENDLESS | {"cluster.ranks_per_node": 2})
    daemon = run.start("--node", env=openmpi | {"PATH": f"{hanging.parent}:{path}"})
    daemon.wait_until("running")
    (mpirun,) = children(rank_of(daemon))
    os.kill(children(mpirun)[1], signal.SIGKILL)
    wait_for(lambda: daemon.log.count("launching") == 2, "the next launch")
    assert re.search("rank 1 on .* died, and mpirun has not ended the job", daemon.log)
    assert daemon.log.count(block) == 2 * length
    daemon.wait_until("running")
    assert "ACTIVAT" not in daemon.log


def test_each_of_many_scattered_nodes_runs_a_rank(tmp_path, openmpi):
    """All the followers' daemons are on one host, each under a name of its own."""
    chosen = random.Random(1).sample(range(1 << 16, 1 << 24), NODES - 1)
    addresses = [f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in chosen]
    (tmp_path / "socket.d").mkdir()
    leader = [BIN.parent / "tests/bin/launch_nodes", tmp_path / "socket", "hostname", GATEWAY]
    options = {"env": os.environ | openmpi, "text": True}
    named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
    daemons, printed = [], []
    with bridged_hosts(1) as (host,):
        limit = ["timeout", str(TIMEOUT * max(1, NODES // 100))]
        with subprocess.Popen(
            [*limit, *leader, *addresses], stdout=subprocess.PIPE, **options
        ) as job:
            for line in job.stdout:
                if line.startswith("{"):
                    request = json.loads(line)
                    name = "node-" + request["host"].replace(".", "-")
                    command = [*host.within, *named, name, *request["command"]]
                    daemons.append(subprocess.Popen(command, **options))
                else:
                    printed.append(line.strip())
        for daemon in daemons:
            daemon.kill()
            daemon.wait()
    assert job.returncode == 0
    names = ["node-" + address.replace(".", "-") for address in addresses]
    assert sorted(printed) == sorted([os.uname().nodename, *names])
