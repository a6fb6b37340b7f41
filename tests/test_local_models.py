import json
import os
import pty
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from perdure.cli.first_model import environment_for
from perdure.domain.errors import SetupError
from perdure.embedded.service import free_port
from perdure.settings import load_settings
from perdure.testing.server import isolated_environment
from tests.helpers import is_running


class Listing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "qwen3"}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def listing():
    with HTTPServer(("127.0.0.1", 0), Listing) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def chat(folder, *arguments, stdin=subprocess.DEVNULL, **environment):
    command = [sys.executable, "-m", "perdure", "chat", "--data-dir", folder, *arguments]
    environment = {**isolated_environment(), "OLLAMA_HOST": f"127.0.0.1:{free_port()}", **environment}
    return subprocess.run(command, stdin=stdin, capture_output=True, text=True, env=environment)


def test_a_running_ollama_is_used_and_without_one_the_choices_are_named(listing, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"OLLAMA_HOST": listing})
    assert environment_for(load_settings(data_dir=tmp_path), None) == {"OLLAMA_BASE_URL": f"http://{listing}"}
    os.environ["OLLAMA_HOST"] = f"127.0.0.1:{free_port()}"
    with pytest.raises(SetupError, match="PERDURE_MODEL=local/"):
        environment_for(load_settings(data_dir=tmp_path), None)


def test_a_download_that_fails_says_what_to_do(listing, tmp_path):
    done = chat(tmp_path, "--model", "local/someone/model-GGUF", HF_ENDPOINT=f"http://{listing}")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "Could not download someone/model-GGUF" in done.stderr
    assert "There is no file" in chat(tmp_path, "--model", "local/missing.gguf").stderr


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_chat_offers_llama_cpp_and_talks_to_a_real_model(tmp_path):
    from tests.gguf_conversion import convert

    convert(weights := tmp_path / "small.gguf")
    for typed in (f"y\n{weights}\nWhat is the capital of France? Be brief.\n/exit\n", "/context\n/exit\n"):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, typed.encode())
        done = chat(tmp_path / "data", stdin=terminal)
        assert (done.returncode, f"local/{weights}" in done.stderr) == (0, True), done.stderr
        print(done.stdout, done.stderr)
    assert int(done.stdout.partition("messages")[2].split()[0].replace(",", "")) > 45, "no reply was stored"
    assert not is_running(str(weights))
