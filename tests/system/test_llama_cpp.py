"""A live llama.cpp server, on a small random model."""

import contextlib
import json
import socket

import gguf
import numpy as np
import pytest

from tests.support.processes import Process, free_port, wait_for
from tests.support.sidecar import SidecarProcess
from tests.support.tools import run, tool
from tests.support.web import request

WIDTH = 64


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "tiny.gguf"
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2**17)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
    shapes = {"token_embd": (len(tokens), WIDTH)} | dict.fromkeys(
        ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), WIDTH
    )
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (WIDTH, WIDTH)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def llama_server(model, *flags):
    port = free_port()
    command = [tool("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", port, "-c", 2**17, "-np", 1, "-t", 1]
    with Process([*command, *flags]) as server:
        server.wait_until(lambda: "server is listening" in server.log(), 60)
        server.port, server.url = port, f"http://127.0.0.1:{port}"
        yield server


def endless_completion(server):
    """A request that runs until its socket is closed."""
    fields = {"prompt": "a", "n_predict": 100_000, "stream": True, "ignore_eos": True, "grammar": 'root ::= "a"+'}
    body = json.dumps(fields)
    client = socket.create_connection(("127.0.0.1", server.port))
    client.sendall(f"POST /completion HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return client


def test_it_shows_the_requests_and_no_figure_that_llama_cpp_lacks(model):
    with llama_server(model, "--metrics") as server, SidecarProcess(f"--upstream=main={server.url}/metrics") as sidecar:

        def sequences():
            return sidecar.scrape().by("state", "kvcache_sequences")

        assert sequences() == {"active": 0, "waiting": 0}
        with endless_completion(server), endless_completion(server):
            wait_for(lambda: sequences() == {"active": 1, "waiting": 1})
        wait_for(lambda: sequences() == {"active": 0, "waiting": 0})

        prompt = json.dumps({"prompt": "a" * 200, "n_predict": 1, "grammar": 'root ::= "a"+'})
        answers = [request("POST", f"{server.url}/completion", prompt).json() for _ in range(2)]
        assert answers[1]["timings"]["cache_n"] > 100  # It does hit; its page only has no count of that.
        page = sidecar.scrape()
        assert page.by("backend", "kvcache_source_info") == {"llama.cpp": 1}
        assert [each.name for each in page.samples if "usage" in each.name or "prefix" in each.name] == []
        assert {page.reason(signal) for signal in ("usage", "capacity", "residency", "prefix_hits")} == {"unsupported"}
        assert run("doctor", server.url).stdout.startswith("engine: llama.cpp")

        server.kill()
        assert (sidecar.scrape().value("kvcache_source_up"), sequences()) == (0, {})


def test_doctor_names_the_flag_that_turns_metrics_on(model):
    with llama_server(model) as server:
        assert "start llama.cpp with --metrics" in run("doctor", server.url).stderr
