"""``kvgauge generate``."""

import dataclasses
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import peft
import pytest
from click.testing import CliRunner

from kvgauge.cli import main
from kvgauge.cli.engine_options import ENGINE_FLAGS
from kvgauge.cli.models import load_model
from kvgauge.common.units import parse_size
from kvgauge.engine import CacheConfig
from tests.engine.support import build, save_with_tokenizer, tiny

PROMPT = "The lighthouse keeper counted ships."  # 36 tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tiny(), tmp_path_factory.mktemp("model"))


@pytest.fixture
def generate(folder):
    def run(*arguments, **options):
        given = ["generate", "--model", folder, "--block-tokens", "4", "--max-new-tokens", "6", *map(str, arguments)]
        return CliRunner().invoke(main, given, catch_exceptions=False, **options)

    return run


def rows(result):
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def stock_completion(folder, **options):
    model, tokenizer = load_model(folder, **options)
    output = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=6)
    return tokenizer.decode(output[0, 36:], skip_special_tokens=True)


def test_every_engine_option_is_a_flag_with_the_same_default():
    defaults = {field.name: field.default for field in dataclasses.fields(CacheConfig)}
    assert {name: flag.get("default", False if "is_flag" in flag else None) for name, flag in ENGINE_FLAGS.items()} == (
        defaults
    )
    assert CacheConfig().device_budget == parse_size(defaults["device_budget"])


def test_answers_go_to_stdout_and_figures_to_stderr(generate, folder):
    result = generate(PROMPT, PROMPT)
    assert result.stdout.splitlines() == [stock_completion(folder)] * 2
    assert "prefix cache backend: radix" in result.stderr
    assert "Prompt 2 of 2: 36 tokens, 35 reused (device 35); 6 new in " in result.stderr


def test_a_second_run_reuses_the_disk(generate, tmp_path):
    (tmp_path / "document").write_text(PROMPT)
    tiers = ("--device-budget", "4KiB", "--host-budget", "2KiB", "--disk-budget", "1MB", "--disk-path", tmp_path / "kv")
    arguments = ("--json", "--prefix-file", tmp_path / "document", "--prompt-file", "-", *tiers)
    reused = [rows(generate(*arguments, input=text))[0]["reused_tokens"] for text in ("Why?", "How many?")]
    assert reused == [{"device": 0, "host": 0, "disk": 0}, {"device": 0, "host": 0, "disk": 36}]


def test_sigterm_in_the_middle_of_an_answer_leaves_the_prompt_on_disk(generate, folder, tmp_path):
    flags = ["--model", folder, "--block-tokens=4", "--disk-budget=10%", f"--disk-path={tmp_path}", "--json"]
    command = [sys.executable, "-m", "kvgauge.cli", "generate", *flags, "--max-new-tokens=600", *[PROMPT] * 50]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()  # The second answer has begun, so the engine has never been idle.
        process.terminate()
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in errors) == (1, False)
    assert rows(generate(PROMPT, *flags))[0]["reused_tokens"] == {"device": 0, "disk": 35}


def test_without_reuse_there_is_no_figure(generate):
    assert rows(generate(PROMPT, "--json", "--disable-radix-cache", "--temperature", "1"))[0]["reused_tokens"] is None


def test_prompt_caches(generate, tmp_path):
    (first,) = rows(generate(PROMPT, "--json", "--save-prompt-cache", tmp_path / "saved"))
    (second,) = rows(generate(PROMPT, "--json", "--load-prompt-cache", tmp_path / "saved"))
    assert (second["completion"], second["reused_tokens"]) == (first["completion"], {"device": 0, "disk": 35})


def test_an_adapter(generate, folder, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(build(), config).save_pretrained(tmp_path, save_embedding_layers=False)
    result = generate(PROMPT, "--json", "--adapter", tmp_path)
    assert rows(result)[0]["completion"] == stock_completion(folder, adapter=str(tmp_path)) != stock_completion(folder)
    assert "backend: lora" in result.stderr


def test_progress_counts_tokens_on_a_terminal(generate):
    assert "41/42" in generate(PROMPT, env={"TTY_COMPATIBLE": "1", "TERM": "xterm"}).stderr


def test_push(generate):
    reports = []

    class PushHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            reports.append(msgspec.msgpack.decode(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), PushHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            rows(
                generate(PROMPT, PROMPT, "--json", "--push", f"http://127.0.0.1:{server.server_port}", "--source", "a")
            )
        finally:
            server.shutdown()
    assert (reports[-1]["source"], reports[-1]["final"]) == ("a", True)
    assert reports[-1]["prefix_cache"]["hit_tokens"] == {"device": 35}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give a prompt, or --prompt-file"),
        (("",), "prompt 1 is empty"),
        (("\udcff",), "prompt 1 is not UTF-8"),
        (("--prompt-file", "nothing.txt"), "cannot read nothing.txt: No such file"),
        (("a", "--max-new-tokens", 5000), "passes the model's limit of 4096"),
        (("a", "--device-budget", "100"), "--device-budget is 100 B, and this model needs at least 2048 bytes"),
        (("a" * 50, "--device-budget", "4KiB"), "more than all tiers hold (--device-budget 4 KiB"),
        (("a", "--disk-budget", "1GB"), "--disk-budget needs --disk-path"),
        (("a", "--prefix-cache-backend", "lmcache"), "needs --lmcache-adapter"),
        (
            ("a", "--prefix-cache-backend", "radix", "--disable-radix-cache"),
            "--disable-radix-cache contradicts --prefix-cache-backend=radix",
        ),
        (("a", "--disk-budget", "1GB", "--disk-path", ""), "--disk-budget needs --disk-path"),
        (("a", "--temperature", "nan"), "is not a number from 0 to 100"),
        (("a", "--save-prompt-cache", "."), "it exists"),
        (("a", "--load-prompt-cache", "nothing"), "nothing is not a prompt cache"),
        (("a", "--push", "ftp://127.0.0.1"), "--push: "),
    ],
)
def test_bad_input(generate, arguments, message):
    result = generate(*arguments)
    assert result.exit_code in (1, 2)
    assert (message in result.stderr, result.stdout) == (True, "")


def test_a_models_own_faults_are_named(generate, tmp_path):
    small = save_with_tokenizer(build(vocab_size=50), tmp_path)
    assert "the tokenizer gives the id 92, and the model has only 50" in generate("z", "--model", small).stderr
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('no system message') }}")
    assert "(no system message): try --no-chat" in generate("A", "--model", small).stderr


def test_odd_settings_give_the_same_answer(generate, folder, tmp_path):
    model = build()
    model.generation_config.return_dict_in_generate = True
    result = generate(PROMPT, "--model", save_with_tokenizer(model, tmp_path), "--temperature", "1e-45")
    assert result.stdout.splitlines() == [stock_completion(folder)]


def test_help_does_not_import_torch():
    script = (
        "import sys; from kvgauge.cli import main\n"
        "for command in ('generate', 'verify'): main([command, '--help'], standalone_mode=False)\n"
        "print('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--device-budget" in output
    assert output.endswith("False\n")
