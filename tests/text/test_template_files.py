"""A chat template that the caller brings, as Jinja or as JSON."""

import argparse
import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from support.checkpoints import Recipe, write_checkpoint
from tailrace import ChatTemplateConfig, InvalidArgumentError, pipeline
from tailrace.cli import model_flags
from tailrace.text.chat_format import ChatFormat
from tailrace.text.template_config import choose_template
from tailrace.text.vocabulary import load_vocabulary

JINJA = """{% for m in messages %}
  {% if m.role == "system" %}«{{ m.content }}»
  {% else %}{{ m.role }}: {{ m.content }}
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}answer:{% endif %}
"""
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
[EXPECTED], _ = render_jinja_template([CHAT], chat_template=JINJA, add_generation_prompt=True)
FILES = {
    "a.jinja": JINJA.encode(),
    "notepad.jinja.txt": JINJA.replace("\n", "\r\n").encode("utf-16"),
    "pasted.jinja": f"```jinja\n{JINJA}```\n".encode(),
    "no suffix": JINJA.encode("utf-8-sig"),
    "misnamed.json": JINJA.encode(),
    "quoted.jinja": json.dumps(JINJA).encode(),
    "tokenizer_config.json": json.dumps({"chat_template": JINJA, "eos_token": "</s>"}).encode(),
    "ours.json": ChatTemplateConfig("hf", chat_template=JINJA).to_json().encode(),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), Recipe("internlm2", layers=1))


def prompt(folder, config, messages=CHAT):
    return choose_template(config, "internlm2", load_vocabulary(folder)).messages2prompt(messages)


def from_flags(*flags):
    parser = argparse.ArgumentParser()
    model_flags.add_arguments(parser)
    return model_flags.template_config(parser.parse_args(["model", *map(str, flags)]))


@pytest.mark.parametrize("name", FILES)
def test_a_jinja_file_renders_as_in_transformers(folder, tmp_path, name):
    (path := tmp_path / name).write_bytes(FILES[name])
    for config in (
        from_flags("--chat-template", path),
        ChatTemplateConfig.from_json(path),
        ChatTemplateConfig(str(path)),
    ):
        assert prompt(folder, config) == EXPECTED


def test_jinja_text_and_a_system_message(folder):
    assert prompt(folder, from_flags("--chat-template", JINJA, "--meta-instruction", "Be brief."), CHAT[1:]) == EXPECTED
    with pipeline(folder, chat_template_config=ChatTemplateConfig("mine", chat_template=JINJA)) as pipe:
        assert pipe.chat_template.messages2prompt(CHAT) == EXPECTED


def test_tools_and_reasoning_are_told_from_the_caller_s_template(folder):
    vocabulary = load_vocabulary(folder)
    config = ChatTemplateConfig("hf", chat_template=JINJA + "{% if tools %}<tool_call>{% endif %}<think>")
    found = ChatFormat(choose_template(config, "internlm2", vocabulary), vocabulary)
    assert (found.tool_call_parser, found._reasons) == ("qwen", True)


def test_a_file_of_markers_is_read_and_written_as_lmdeploy_has_it(folder, tmp_path):
    markers = ChatTemplateConfig("mine", system="[", eosys="]", user="U", eoh=".", assistant="A")
    assert "chat_template" not in markers.to_json(tmp_path / "a.json")
    assert prompt(folder, from_flags("--chat-template", tmp_path / "a.json")) == "[Be brief.]UHello.A"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jinja", JINJA.replace("{% else %}", "{% els %}"), "line 3 is not valid Jinja"),
        ("a.jinja", "", "no prompt would reach the model"),
        ("a.txt", "{{ prompt }}", "Jinja that reads `messages`"),
        ("a.json", '{"model_name": "a"\n"user": "{{ messages }}"}', "Expecting ',' delimiter: line 2"),
        ("a.json", json.dumps({"model_name": "internlm2", "chat_template": JINJA}), "names another template"),
        ("absent.jinja", None, "No such file"),
    ],
)
def test_a_bad_template_is_refused_with_its_cause(folder, tmp_path, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(InvalidArgumentError, match=cause):
        prompt(folder, ChatTemplateConfig(str(tmp_path / name)))
