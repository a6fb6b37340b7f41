import json
import os
import pty
import subprocess
import sys

import pytest

from perdure.cli.default_model import environment_for
from perdure.domain.errors import SetupError
from perdure.embedded.chat_template import with_tools
from perdure.embedded.service import free_port
from perdure.settings import load_settings
from perdure.testing.server import isolated_environment
from tests.support.helpers import is_running
from tests.support.raw_server import raw_server

MODELS = {"talker": ["completion"], "qwen3": ["completion", "tools"]}
LLAMA_3 = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}"
    "<|eot_id|>{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
)
NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ m.content + eos_token }}{% endif %}"
    "{% endfor %}"
)


def ollama(request):
    if request.path == "/api/show":
        return 200, {}, json.dumps({"capabilities": MODELS[request.json["model"]]}).encode()
    return 200 if request.path == "/v1/models" else 404, {}, json.dumps({"data": [{"id": n} for n in MODELS]}).encode()


@pytest.fixture
def listing():
    with raw_server(ollama) as server:
        yield server.url.removeprefix("http://")


def chat(folder, *arguments, stdin=subprocess.DEVNULL, **environment):
    command = [sys.executable, "-m", "perdure", "chat", "--data-dir", folder, *arguments]
    environment = {**isolated_environment(), "OLLAMA_HOST": f"127.0.0.1:{free_port()}", **environment}
    return subprocess.run(command, stdin=stdin, capture_output=True, text=True, env=environment)


def test_a_running_ollama_is_used_and_without_one_the_choices_are_named(listing, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"OLLAMA_HOST": listing})
    assert environment_for(load_settings(data_dir=tmp_path), None) == {"OLLAMA_BASE_URL": f"http://{listing}"}
    monkeypatch.delitem(MODELS, "qwen3")
    with pytest.raises(SetupError, match="PERDURE_MODEL=local/"):
        environment_for(load_settings(data_dir=tmp_path), None)
    os.environ["OLLAMA_HOST"] = f"127.0.0.1:{free_port()}"
    with pytest.raises(SetupError, match="PERDURE_MODEL=local/"):
        environment_for(load_settings(data_dir=tmp_path), None)


def test_a_download_that_fails_says_what_to_do(listing, tmp_path):
    done = chat(tmp_path, "--model", "local/someone/model-GGUF", HF_ENDPOINT=f"http://{listing}")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "Could not download someone/model-GGUF" in done.stderr
    assert "There is no file" in chat(tmp_path, "--model", "local/missing.gguf").stderr


@pytest.mark.parametrize(
    ("source", "opening", "to_user", "ending"),
    [
        (LLAMA_3, "<|start_header_id|>system<|end_header_id|>\n\n", "<|eot_id|><|start_header_id|>user", "\n\n"),
        (NO_SYSTEM, "[INST] ", "</s>[INST] ", " [/INST]"),
        (None, "<|im_start|>system\n", "<|im_end|>\n<|im_start|>user\n", "<|im_start|>assistant\n"),
    ],
)
def test_a_file_s_own_turn_markers_go_into_the_template_that_ollama_gets(source, opening, to_user, ending):
    template = with_tools({"tokenizer.chat_template": source, "eos_token": "</s>"})
    assert template.startswith(opening + "{{ .System }}")
    assert '"assistant" }}' + to_user in template
    assert template.endswith(ending)


def test_a_template_that_reaches_for_python_is_not_run():
    with pytest.raises(SetupError, match="PERDURE_LOCAL_MODEL_URL"):
        with_tools({"tokenizer.chat_template": LLAMA_3 + "{{ messages.__class__.__mro__ }}", "eos_token": ""})


@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_chat_offers_a_local_model_and_talks_to_a_real_one(tmp_path):
    from tests.support.gguf_conversion import convert

    convert(weights := tmp_path / "small.gguf")
    for typed in (f"y\n{weights}\nWhat is the capital of France? Be brief.\n/exit\n", "/context\n/exit\n"):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, typed.encode())
        done = chat(tmp_path / "data", stdin=terminal)
        assert (done.returncode, f"local/{weights}" in done.stderr) == (0, True), done.stderr
        print(done.stdout, done.stderr)
    assert int(done.stdout.partition("messages")[2].split()[0].replace(",", "")) > 45, "no reply was stored"
    assert not is_running(str(tmp_path / "data/ollama/ollama"))
