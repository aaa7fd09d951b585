"""The real programs of docs/recipes.md, set up as that page says, against a scripted model.

Each runs only if TAILRACE_TEST_PROGRAMS names a folder that has it. test_coding_agents.py always sends their requests.
"""

import dataclasses
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support import manual
from support.scripted import TINY, call, scripted, write_model
from support.servers import PATIENCE_SECONDS, free_port

BLOCKS = [text for language, text in manual.blocks(manual.ROOT / "docs/recipes.md") if language == "text"]
SECRET = "the-walrus-is-asleep"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), dataclasses.replace(TINY, positions=2**17))
    with scripted(folder, served_name="local") as served:
        yield served


def recipes(server, word):
    return [text.replace("23333", str(server.port)) for text in BLOCKS if word in text]


@pytest.fixture
def run(tmp_path):
    """Runs a program in an empty home. All but loopback is behind a proxy that does not exist."""
    (tmp_path / "note.txt").write_text(SECRET)
    nowhere = f"http://127.0.0.1:{free_port()}"
    usual = {"HOME": str(tmp_path), "PATH": os.defpath, "NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    usual |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), nowhere)

    def run_program(name, *words, **variables):
        program = Path(os.environ.get("TAILRACE_TEST_PROGRAMS", tmp_path)) / name
        if not program.is_file():
            pytest.skip(f"TAILRACE_TEST_PROGRAMS has no {name}")
        result = subprocess.run(
            [program, *words],
            cwd=tmp_path,
            env=usual | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=4 * PATIENCE_SECONDS,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run_program


def two_conversations(server, tool_call, converse):
    """The model calls the tool until it has seen the file's text. Gives the second one's share of cached tokens."""
    server.script.text = lambda prompt: "It sleeps." if SECRET in prompt else tool_call
    assert "It sleeps." in converse("What does the note say?")
    server.script.text = "Nothing to do."
    before = [server.metric(f"{kind}_tokens_total") for kind in ("cached", "prompt")]
    assert "Nothing to do." in converse("Is anything left?")
    cached, prompt = (server.metric(f"{kind}_tokens_total") for kind in ("cached", "prompt"))
    print(f"{cached - before[0]:.0f} of {prompt - before[1]:.0f} tokens were cached")
    return (cached - before[0]) / (prompt - before[1])


def test_codex(server, run, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(*recipes(server, "model_provider"))
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    reading = call("exec_command", cmd="cat note.txt")
    assert two_conversations(server, reading, lambda text: run("codex", "exec", text)) >= 0.75


def test_claude_code(server, run, tmp_path):
    variables = dict(re.findall(r"export (\w+)=(.*)", *recipes(server, "ANTHROPIC_BASE_URL")))
    reading = call("Read", file_path=str(tmp_path / "note.txt"))
    assert two_conversations(server, reading, lambda text: run("claude", "-p", text, **variables)) >= 0.75


def test_lm_evaluation_harness(server, run, tmp_path):
    """Two tasks of our own stand for the recipe's, whose data would be downloaded."""
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"question": "Two and two?", "answer": "Four", "choices": ["Four", "Five"]}))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}, "test_split": "test"}
    kinds = {
        "arc_easy": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "gsm8k": {"output_type": "generate_until", "doc_to_target": "answer"},
    }
    for name, kind in kinds.items():
        task = {"task": f"own_{name}", "doc_to_text": "question"} | data | kind
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    server.script.text = "Four"
    for recipe in recipes(server, "lm_eval"):
        words = shlex.split(re.sub("|".join(kinds), r"own_\g<0>", recipe).replace("\\\n", ""))
        table = run(*words, "--include_path", tmp_path)
        assert re.search(r"own_gsm8k.*exact_match *\|[^|]*\| *1\b", table), table
        assert ("own_arc_easy" in words[4]) == bool(re.search(r"own_arc_easy.*acc", table)), table
