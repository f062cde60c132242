"""The JSON Schemas agree with what muond sends, takes and refuses."""

import json
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import pytest
from harness import ENDLESS, ROOT, Connection, Run
from jsonschema import Draft202012Validator
from reference import METHODS, PROTOCOL, muond, read_config, rows

CONFIG_SCHEMA = json.loads(muond("--schema").stdout)
CONFIGS = Draft202012Validator(CONFIG_SCHEMA)
SHIPPED = sorted([*ROOT.glob("examples/*.json"), *ROOT.glob("systemd/*.json")])


def check(value: Any, definition: str) -> None:
    """Stricter than a client should be: each field must be one that the schema names."""
    schema = {"$defs": PROTOCOL["$defs"], "$ref": f"#/$defs/{definition}"}
    Draft202012Validator(schema).validate(value)
    assert set(value) <= set(fields(schema, value)), definition


def fields(schema: dict[str, Any], value: Any) -> Iterator[str]:
    yield from schema.get("properties", {})
    if "$ref" in schema:
        yield from fields(PROTOCOL["$defs"][schema["$ref"].split("/")[-1]], value)
    for variant in schema.get("oneOf", []):
        if variant["properties"]["kind"]["const"] == value["kind"]:
            yield from fields(variant, value)


def leaves(schema: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    for name, inner in schema["properties"].items():
        if "properties" in inner:
            yield from leaves(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, inner


def test_both_are_schemas() -> None:
    Draft202012Validator.check_schema(PROTOCOL)
    Draft202012Validator.check_schema(CONFIG_SCHEMA)


def catch_up(listener: Connection) -> list[Any]:
    """Read the events so far. A subscriber that is far behind would miss the later ones."""
    listener.send("status")
    return list(takewhile(lambda message: "id" not in message, map(json.loads, listener.lines)))


def test_real_messages(new_run: Callable[..., Run]) -> None:
    run = new_run(ENDLESS | {"train.dtype": "fp16", "train.eval_every": 1})
    socket = run.start("--paused").wait_until("paused")["socket"]
    calls: list[tuple[str, dict[str, Any]]] = [
        ("status", {}),
        ("subscribe", {}),
        ("checkpoint", {"keep": True}),
        ("resume", {}),
        ("pause", {}),
        ("set", {"changes": {"muon.lr": 0.01}}),
        ("resume", {"from": "latest", "skip_steps": 1, "paused": True}),
        ("get", {"key": "muon.lr"}),
        ("reload", {}),
        ("stop", {"preempt": False, "if_saved": True}),
    ]
    assert {method for method, _ in calls} == set(METHODS)
    lines = Draft202012Validator(PROTOCOL)
    with Connection(socket) as listener:
        listener.call("subscribe")
        for method, params in calls:
            lines.validate({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
            with Connection(socket) as client:
                client.send(method, **params)
                reply = client.receive()
            check(reply, "reply")
            check(reply["result"], f"{method}.result")
            if method == "resume" and not params:
                run.daemons[0].wait_until(step=1)
                with Connection(socket) as client:
                    client.send("resume", **{"from": "nothing"})
                    check(client.receive(), "refusal")
            if method == "pause":
                notifications = catch_up(listener)
        notifications += [json.loads(line) for line in listener.lines]
    for notification in notifications:
        lines.validate(notification)
        check(notification["params"], "event")
    assert {n["params"]["kind"] for n in notifications} == {"step", "state", "save", "warning"}
    check(json.loads((run.dir / "status.json").read_text()), "status")
    for line in run.metrics():
        check(line, "metrics")


def test_both_refuse_the_same_requests(new_run: Callable[..., Run]) -> None:
    socket = new_run().start("--paused").wait_until("paused")["socket"]
    with Connection(socket) as client:
        for request in [
            {"jsonrpc": "1.0", "method": "status"},
            {"method": "launch"},
            {"method": "status", "params": {"verbose": True}},
            {"method": "stop", "params": {"preempt": "yes"}},
            {"method": "resume", "params": {"from": "latest", "skip_steps": -1}},
            {"method": "set"},
            {"method": "get"},
            {"method": "set", "params": {"changes": {}}},
        ]:
            message = {"jsonrpc": "2.0", "id": 1, **request}
            assert not Draft202012Validator(PROTOCOL).is_valid(message), message
            client.socket.sendall(json.dumps(message).encode() + b"\n")
            check(client.receive(), "refusal")


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_configs(path: Path) -> None:
    CONFIGS.validate(read_config(path))


def test_each_key_has_a_type() -> None:
    described = dict(leaves(CONFIG_SCHEMA))
    listed = {name.split("[]")[0] for name in rows(muond("--keys").stdout)}
    assert set(described) == listed
    for name, schema in described.items():
        assert not Draft202012Validator(schema).is_valid({"no": "such value"}), name
        if "default" in schema:
            Draft202012Validator(schema).validate(schema["default"])


GROUP = {"name": "head", "match": "*embed*", "optimizer": "adamw"}


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ({}, True),
        ({"model.architectures": ["LlamaForCausalLM"], "model.rope_scaling": None}, True),
        ({"data.train": [{"files": "train.txt", "weight": 2}], "data.val": "val.txt"}, True),
        ({"optimizer.muon.ns_coefficients": "polar_express", "train.zero_stage": 3}, True),
        ({"optimizer.muon.ns_coefficients": [3, -4, 2]}, True),
        ({"optimizer.groups": [GROUP | {"betas": [0, 0.5]}]}, True),
        ({"optimizer.groups": [GROUP | {"nesterov": True}]}, False),
        ({"optimizer.groups": [{"name": "head", "optimizer": "adamw"}]}, False),
        ({"optimizer.muon.ns_coefficients": [[3, -4]]}, False),
        ({"optimizer.adamw.betas": [0.9, 1]}, False),
        ({"data.train": [{"files": "train.txt"}]}, False),
        ({"train.zero_stage": 4}, False),
        ({"train.steps": 1.5}, False),
        ({"train.step": 1}, False),
        ({"train.steps": None}, False),
        ({"train.steps": None, "train.epochs": 0.5}, True),
        ({"train.epochs": 2}, False),
        ({"model.hidden_size": None}, False),
        ({"model": None}, False),
        ({"schedule.kind": "steep"}, False),
    ],
    ids=str,
)
def test_both_judge_a_config_alike(
    new_run: Callable[..., Run], keys: dict[str, Any], valid: bool
) -> None:
    run = new_run(keys)
    assert CONFIGS.is_valid(run.config) == valid
    muond("--config", run.config_path, "--check", expect=0 if valid else 78)
