"""Loading a model by name or from a folder."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import click
import huggingface_hub.constants
import pytest
import torch

from kvgauge.cli.models import download_size, load_model
from tests.engine.support import build, save_with_tokenizer, tiny
from tests.support.processes import closed_port


@contextmanager
def hub_at(port, monkeypatch, cache):
    template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield


@contextmanager
def hub_served_by(handler, monkeypatch, cache):
    with HTTPServer(("127.0.0.1", 0), handler) as server, hub_at(server.server_port, monkeypatch, cache):
        threading.Thread(target=server.serve_forever).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.fixture
def no_network(monkeypatch, tmp_path):
    with closed_port() as port, hub_at(port, monkeypatch, tmp_path):
        yield


def test_a_folder(tmp_path):
    folder = save_with_tokenizer(build(dtype=torch.bfloat16), tmp_path)
    model, tokenizer = load_model(folder)
    expected = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    assert (model.device.type, model.dtype, model.training) == (*expected, False)
    assert tokenizer("AB").input_ids == [35, 36]


def test_no_network(no_network):
    with pytest.raises(click.ClickException, match=r"cannot load owner/model: Hugging Face cannot be reached"):
        load_model("owner/model")


def test_no_network_with_the_model_downloaded_before(no_network, tmp_path):
    repository = tmp_path / "models--owner--model"
    save_with_tokenizer(tiny(), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    assert load_model("owner/model")[0].config.hidden_size == 32


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(404, "RepoNotFound", "no such model"), (403, "GatedRepo", "it is gated"), (503, "", "cannot be reached")],
)
def test_what_the_hub_says(status, code, message, monkeypatch, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with hub_served_by(Hub, monkeypatch, tmp_path), pytest.raises(click.ClickException, match=message):
        load_model("owner/model")


def test_the_size_of_a_download_is_known_beforehand(monkeypatch, tmp_path):
    class HubWithWeights(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/owner/model/resolve/main/model.safetensors" else 404)
            self.send_header("Content-Length", "270000000")
            self.end_headers()

    with hub_served_by(HubWithWeights, monkeypatch, tmp_path):
        assert [download_size(name) for name in ("owner/model", "owner/sharded")] == [270_000_000, None]


def test_folders_that_hold_no_model(tmp_path):
    with pytest.raises(click.ClickException, match="neither a folder nor a Hugging Face name"):
        load_model(str(tmp_path / "nothing"))
    with pytest.raises(click.ClickException, match=r"has no config\.json"):
        load_model(str(tmp_path))
    tiny("gpt2").save_pretrained(tmp_path)
    with pytest.raises(click.ClickException, match="tokenizer"):
        load_model(str(tmp_path))
    save_with_tokenizer(tiny(), tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(click.ClickException, match="cannot load the model"):
        load_model(str(tmp_path))
