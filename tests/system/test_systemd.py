"""The shipped units, under real systemd."""

import re

from harness import ENDLESS, ROOT, assert_undisturbed, wait_for
from machines import SHARED


def test_a_life_under_systemd_ends_on_the_same_bits(new_run, network):
    (machine,) = network.boot()
    run = new_run(ENDLESS | {"cluster.ranks_per_node": 2})
    machine.configure(run)
    machine.systemctl("start")
    assert machine.wait_until(step=3)["ranks"] == 2
    line = r'Status: "running, step \d+ of 1000000000, loss \d\.\d{4}"'
    wait_for(lambda: re.search(line, machine.systemctl("status")), "the status line")
    assert machine.run("ps", "-o", "user=", machine.show("MainPID")) == "muond"
    assert machine.show("WatchdogTimestampMonotonic") != "0"
    assert ":7746" not in machine.run("ss", "--listening", "--tcp", "--numeric")
    as_nobody = ["setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups"]
    assert "user and group only" in machine.execute(*as_nobody, "muonctl", expect=1).stderr

    step = machine.ctl("pause")["step"]
    assert machine.ctl("checkpoint")["step"] == step
    machine.systemctl("restart")
    assert machine.wait_until("paused")["step"] == step
    machine.ctl("resume")

    seen = machine.wait_until(step=step + 3)["step"]
    machine.systemctl("stop")
    assert machine.show("Result") == "success"
    saved = run.checkpoint().manifest["step"]
    assert saved >= seen

    machine.systemctl("start")
    machine.wait_until(step=saved + 3)
    machine.run("kill", "-KILL", machine.show("MainPID"))
    wait_for(lambda: machine.show("NRestarts") == "1", "the restart")
    machine.wait_until(step=saved + 3)

    victim = machine.processes("^/usr/bin/muond --supervised")[-1]
    machine.run("kill", "-KILL", victim)
    wait_for(lambda: "the next launch is in" in machine.journal(), "the relaunch")
    machine.wait_until(step=saved + 6)

    machine.ctl("stop", "--preempt")
    wait_for(lambda: machine.show("NRestarts") == "2", "the restart")
    machine.wait_until(step=run.checkpoint().manifest["step"] + 3)
    stopped = machine.ctl("stop")
    wait_for(lambda: machine.show("ActiveState") == "inactive", "the end")
    assert (stopped["state"], stopped["step"]) == ("stopped", run.checkpoint().manifest["step"])
    assert_undisturbed(run, new_run(ENDLESS))


def test_reload_takes_only_a_config_that_fits(new_run, network):
    (machine,) = network.boot()
    run = new_run(ENDLESS)
    machine.configure(run)
    machine.systemctl("start")
    machine.wait_until(step=1)
    machine.ctl("checkpoint")
    rank = machine.processes("--supervised")

    machine.configure(run.edit({"model.num_hidden_layers": 3}))
    machine.systemctl("reload", expect=1)
    assert "num_hidden_layers" in machine.journal()
    assert machine.processes("--supervised") == rank

    machine.configure(run.edit({"model.num_hidden_layers": 2, "train.steps": 10**8}))
    machine.systemctl("reload")
    machine.wait_until(steps=10**8)


def test_a_bad_config_does_not_loop(new_run, network):
    (machine,) = network.boot()
    machine.configure(new_run({"train.stesp": 5}))
    machine.systemctl("start", expect=1)
    assert (machine.show("SubState"), machine.show("ExecMainStatus")) == ("failed", "78")
    assert "train.stesp" in machine.show("StatusText")


def test_the_stop_timeout_extends_while_the_ranks_end(new_run, network):
    (machine,) = network.boot()
    run = new_run(ENDLESS)
    machine.configure(run)
    machine.override("TimeoutStopSec=2")
    machine.systemctl("start")
    seen = machine.wait_until(step=3)["step"]
    (rank,) = machine.processes("--supervised")
    machine.run("kill", "-STOP", rank)
    machine.systemctl("stop", "--no-block")
    machine.run("sleep", 3)
    machine.run("kill", "-CONT", rank)
    wait_for(lambda: machine.show("ActiveState") != "deactivating", "the end")
    assert machine.show("Result") == "success"
    assert run.checkpoint().manifest["step"] >= seen


def test_the_template_and_the_default_config(new_run, network):
    (machine,) = network.boot()
    run = new_run()
    machine.configure(run, "short")
    machine.systemctl("start", unit="muond@short")
    assert machine.ctl("wait", "finished")["step"] == 16

    machine.write("/etc/muond/muond.json", (ROOT / "systemd/muond.json").read_text())
    machine.run("cp", SHARED / "train.txt", "/var/lib/muond")
    machine.systemctl("start")
    assert machine.ctl("--run-dir", "/var/lib/muond/run", "wait", "running")["steps"] == 2000
    assert "/run/muond@short/control.sock" in machine.ctl("status", expect=1)
    assert machine.ctl("--run-dir", SHARED / run.dir.name, "status")["state"] == "finished"


def test_both_units_have_the_same_settings():
    plain, template = ((ROOT / f"systemd/muond{at}.service").read_text() for at in ("", "@"))
    for instance, fixed in [(" for the run %i", ""), ("@%i", ""), ("%i.json", "muond.json")]:
        template = template.replace(instance, fixed)
    assert template == plain
