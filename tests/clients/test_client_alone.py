"""The distribution under `client/`, installed with the oldest versions that it allows."""

import json
import subprocess
import sys
import tomllib

import pytest

from perdure.testing import Call
from tests.support.helpers import ROOT, prepared

IMPORT_ALL = """
import importlib, pkgutil, perdure.starter
for module in pkgutil.iter_modules(perdure.starter.__path__):
    importlib.import_module(f"perdure.starter.{module.name}")
from perdure.starter import *
"""
WHERE = "import perdure.starter; print(perdure.starter.__file__)"


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=90, **options).stdout


@pytest.fixture
def python():
    return prepared("client") / "bin/python"


def test_it_is_small_whole_and_at_its_floors(python):
    listed = json.loads(output("uv", "pip", "list", "--quiet", "--format", "json", "--python", python))
    versions = {package["name"]: package["version"] for package in listed}
    assert (versions["temporalio"], versions["pydantic"], len(versions) <= 20) == ("1.30.0", "2.12.0", True)
    assert sum(file.lstat().st_size for file in (python.parents[1] / "lib").rglob("*")) < 90e6
    output(python, "-I", "-c", IMPORT_ALL)


def test_it_has_the_server_s_version_and_the_server_does_not_depend_on_it():
    server, client = (tomllib.loads((ROOT / at / "pyproject.toml").read_text())["project"] for at in (".", "client"))
    assert client["version"] == server["version"]
    assert [wanted for wanted in server["dependencies"] if "perdure" in wanted] == []


def test_it_runs_a_workflow_that_asks_an_agent_and_serves_its_tool(python, server, model, http):
    http.delete("/agents/key:customer-4711")  # Another test runs this example too, with another script.
    handle = model.script(Call("refund", {"order_id": "A-17"}), "It is on its way.").handle
    example = ROOT / "examples/order_workflow.py"
    said = output(python, "-I", example, handle, server.temporal_address, server.url, input="y\n")
    assert said.endswith("[payments] refunded A-17\ncompleted: It is on its way.\n")


def test_it_streams_a_reply(python, server, model):
    code = """
import sys
from perdure.starter import Perdure
with Perdure(sys.argv[1]) as perdure:
    print("".join(event.text for event in perdure.stream(perdure.create_agent(model=sys.argv[2]).id, "Hi")))
"""
    assert output(python, "-I", "-c", code, server.url, model.script("One, two.").handle) == "One, two.\n"


@pytest.mark.parametrize("order", [("perdure", "perdure_client"), ("perdure_client", "perdure")])
def test_beside_the_server_the_server_s_copy_is_used_and_either_can_be_removed(tmp_path, order):
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    python = tmp_path / "bin/python"
    for name in order:
        (wheel,) = prepared("wheels").glob(f"{name}-*.whl")
        output("uv", "pip", "install", "--quiet", "--offline", "--no-deps", "--python", python, wheel)
    assert "site-packages/perdure/starter" in output(python, "-I", "-c", WHERE)
    output("uv", "pip", "uninstall", "--quiet", "--python", python, order[0])
    assert f"site-packages/{order[1]}/" in output(python, "-I", "-c", WHERE)


def test_it_works_from_a_plain_folder_and_gives_way_to_a_checkout(tmp_path):
    """As a serverless function is packed, and as a contributor installs the server."""
    (wheel,) = prepared("wheels").glob("perdure_client-*.whl")
    output("uv", "pip", "install", "--quiet", "--offline", "--no-deps", "--target", tmp_path, wheel)
    for path, used in (([tmp_path], tmp_path), ([tmp_path, ROOT], ROOT)):
        code = f"import sys; sys.path += {[*map(str, path)]}; {WHERE}"
        assert output(sys.executable, "-I", "-S", "-c", code).startswith(str(used))
