"""The system's config above the user's. Each test sees an /etc of its own, in a mount namespace."""

import json
import shlex

import jsonschema
import pytest
import yaml
from support import lab


@pytest.fixture
def managed(chia):
    lab.need(lab.IS_ROOT, "root, to own the system's config")
    overlay = f"mount -t overlay overlay -o lowerdir={chia.folder}/etc:/etc /etc"
    script = f'{overlay} && exec {chia.executable} "$@"'
    chia.executable = chia.write("managed", f'#!/bin/sh\nexec unshare -m sh -c {shlex.quote(script)} sh "$@"\n', 0o755)
    return lambda **section: chia.write("etc/openchia/config.yaml", json.dumps({"openchia": section}, default=str))


def test_the_user_and_the_package_can_only_narrow(chia, managed, api):
    chia.config(egress=api.egress(), limits={"memory": "8GiB", "time": "10m"}, require_approval=False)
    managed(egress={"allowed_hosts": ["other.example"]}, limits={"memory": "1GiB", "time": "1h"}, require_approval=True)
    shown = {it["key"]: (it["value"], it["origin"], it["overruled"]) for it in chia.json("config", "show")}
    assert shown["limits.memory"] == ("1GiB", "system", "8GiB") and shown["limits.time"] == ("10m", "user", None)
    assert shown["egress.allowed_hosts"] == ("[]", "system", f"[{api.host}]")
    assert shown["min_landlock_abi"] == ("2", "built-in", None)
    assert "limits.memory: your config says 8GiB" in chia("config", "validate", code=1).err

    chia.package(f"from http_client import *\nprint(fetch('{api.url}/v1/a')[0])", egress_allowlist=[api.rule()])
    assert chia("run", "package").out == "403\n"
    managed(egress={"allowed_hosts": [api.host, "other.example"]})
    assert chia("run", "package").out == "200\n"
    assert chia.evidence()["config"]["system"]
    chia("config", "validate")


def test_no_flag_or_variable_passes_the_system(chia, managed):
    managed(limits={"memory": "1GiB"}, require_approval=True, allow_unreviewed=False)
    elsewhere = {
        "OPENCHIA_HOME": str(chia.folder / "another"),
        "XDG_CONFIG_HOME": "/nowhere",
        "XDG_CONFIG_DIRS": "/nowhere",
    }
    assert "the operator allows 1GiB" in chia("exec", "--limit", "memory=2GiB", "true", env=elsewhere, code=125).err
    assert "needs approval" in chia("exec", "true", env=elsewhere, code=125).err
    chia.package("pass", approve=False)
    assert "forbids --yes" in chia("approve", "package", "--yes", env=elsewhere, code=1).err


def test_a_system_config_that_others_can_change_stops_every_command(chia, managed):
    file = managed()
    chia("exec", "true")
    file.chmod(0o666)
    assert "chmod go-w /etc/openchia/config.yaml" in chia("exec", "true", code=125).err


def test_the_schemas_take_what_the_docs_and_examples_write_and_refuse_a_typo(chia):
    manifest, config, batch = (
        jsonschema.Draft202012Validator(json.loads(chia("schema", name).out))
        for name in ["manifest", "config", "batch"]
    )
    for name in ["manifest", "config", "batch", "receipt"]:
        assert json.loads((lab.ROOT / f"docs/schemas/{name}.json").read_text()) == chia.json("schema", name)
    files = [*lab.ROOT.glob("examples/**/openchia.yaml"), *lab.ROOT.glob("control/templates/*/openchia.yaml")]
    pages = [page.read_text() for page in [*lab.ROOT.glob("docs/*.md"), lab.ROOT / "README.md"]]
    blocks = [block.split("```")[0] for page in pages for block in page.split("```yaml\n")[1:]]
    checked = 0
    for document in (
        yaml.safe_load(text) for text in [*(file.read_text() for file in files), *blocks] if "\n---" not in text
    ):
        if "openchia" in document or "name" in document:
            (config if "openchia" in document else batch if "tasks" in document else manifest).validate(document)
            checked += 1
    assert checked > len(files)
    assert not manifest.is_valid({"name": "a", "command": ["a"], "limit": {}})
    assert not config.is_valid({"openchia": {"egress": {"allowed_host": []}}})


def test_validate_looks_for_each_runtime(chia):
    chia.config(runtimes=[chia.folder / "tools"])
    assert "take it out of openchia.runtimes" in chia("config", "validate", code=1).err
    chia.write("tools/bin/tool", "")
    chia("config", "validate")
