"""The manual's code runs."""

import re
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        pytest.param("docs/testing.md", marks=pytest.mark.soak),  # It starts a server of its own.
        "docs/tools.md",
        "docs/rules.md",
        "docs/services.md",
        "docs/memory.md",
        "docs/clients.md",
    ],
)
def test_the_examples_in_the_docs_run(page, server, model, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    code = re.sub(r'"anthropic/[\w-]+"', repr(model.script().handle), code.replace("http://127.0.0.1:8283", server.url))
    (example := tmp_path / "test_example.py").write_text(code)
    runner = ["-m", "pytest", "-q"] if "def test_" in code else []
    done = subprocess.run([sys.executable, *runner, example], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stdout + done.stderr
