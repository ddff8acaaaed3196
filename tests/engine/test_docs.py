"""The manual's examples, on a tiny model."""

import dataclasses
import re
import shlex

import pytest
from click.testing import CliRunner

from kvgauge.cli import main
from kvgauge.engine import CacheConfig
from tests.engine.support import save_with_tokenizer, tiny, with_cache
from tests.support.docs import blocks
from tests.support.tools import ROOT

PAGE = "docs/engine.md"
MANUAL = (ROOT / PAGE).read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_with_tokenizer(tiny(), tmp_path / "model")


def test_the_python_examples_print_what_their_comments_say(model, tmp_path, capsys):
    (keyword,) = with_cache(tiny(), None)
    code = "\n".join(blocks(PAGE, "python"))
    stand_ins = {
        MODEL: model,
        "* 70": "* 12",  # as many full blocks, at a token a character
        "http://127.0.0.1:19841": f"unix:{tmp_path}/nobody",
        "cache=cache": f"{keyword}=cache",
    }
    for real, stand_in in stand_ins.items():
        assert real in code
        code = code.replace(real, stand_in)
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", code) != []


def test_the_commands_run_and_a_second_run_reads_the_disk(model, tmp_path):
    (tmp_path / "document.txt").write_text("The keeper counted ships. " * 10)
    commands = (shlex.split(block.replace(MODEL, model)) for block in blocks(PAGE, "sh"))
    generate, verify = (arguments for program, *arguments in commands if program == "kvgauge")
    results = [CliRunner().invoke(main, line, env={"KVGAUGE_MODEL": model}) for line in (generate, generate, verify)]
    assert [result.exit_code for result in results] == [0, 0, 0]
    assert ["disk 256" in result.stderr for result in results[:2]] == [False, True]


def test_every_option_is_listed_with_its_default():
    rows = re.findall(r"^\| (`.*?`) \| (.*?) \|", MANUAL.partition("## Options")[2].partition("###")[0], re.MULTILINE)
    listed = {name: default.strip("`") for names, default in rows for name in re.findall(r"\w+", names)}
    defaults = {field.name: field.default for field in dataclasses.fields(CacheConfig)}
    assert listed.keys() == defaults.keys()
    for name, default in defaults.items():
        assert listed[name] in (("none", "off") if default is None or default is False else (str(default),)), name
