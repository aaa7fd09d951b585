"""Every text file reads alike however an editor saved it, and a checkpoint's templates and tokens are all found."""

import io
import json
import sys

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from support.adapters import write_adapter
from support.checkpoints import Recipe, write_checkpoint
from support.edited_checkpoints import TINY, logits_of
from support.text_folders import edit_json
from tailrace import CheckpointError, GenerationConfig, cli
from tailrace.text.files import decode_text, read_settings

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
RECIPE = Recipe(shards=2, group_size=32, packing="gptq_v2", **TINY)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")), st.sampled_from(ENCODINGS), st.booleans())
def test_any_text_survives_any_editor(text, encoding, on_windows):
    saved = f"{{ {text}".replace("\n", "\r\n" if on_windows else "\n")
    assert decode_text(saved.encode(encoding)) == f"{{ {text}"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_the_engines_json_files_may_be_in_any_encoding(encoding, tmp_path):
    model, adapter = write_checkpoint(tmp_path / "model", RECIPE), write_adapter(tmp_path / "adapter", RECIPE, 4)
    edit_json(adapter / "adapter_config.json", alpha_pattern={"up_proj": 1}, base_model_name_or_path="模型")
    expected = logits_of(model, adapter=adapter)
    edit_json(model / "quantize_config.json", format="gptq_v2")
    edit_json(model / "config.json", quantization_config=None)
    for path in tmp_path.glob("*/*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    np.testing.assert_array_equal(logits_of(model, adapter=adapter), expected)
    (model / "config.json").write_text('{\n"a": 1,\n}', encoding)
    with pytest.raises(CheckpointError, match=r"config\.json is not valid JSON.*line 3"):
        logits_of(model)


def test_the_console_reads_a_piped_file_in_any_encoding(tmp_path, monkeypatch, capsys):
    def replies(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)), "utf-8"))
        assert cli._main("tailrace", ["chat", str(tmp_path), "--device", "cpu", "--session-len", "256"]) == 0
        return capsys.readouterr().out

    write_checkpoint(tmp_path, RECIPE)
    monkeypatch.setattr("tailrace.cli.chat.GenerationConfig", lambda **_: GenerationConfig(max_new_tokens=6))
    text = "end\n你好\nthere\n\nAgain\n\nexit\nUnread"
    expected = replies(text.encode())
    for encoding in ("utf-8-sig", "utf-16"):
        assert replies(text.replace("\n", "\r\n").encode(encoding)) == expected


def test_templates_and_named_tokens_are_those_of_transformers(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_checkpoint(tmp_path, Recipe(**TINY)))
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools", "rag.v2": "with documents"}
    tokenizer.save_pretrained(tmp_path)
    stale = [{"name": "other", "template": "stale"}]
    extra = {"image_token": "<image>", "extra_special_tokens": {"eot_token": "<eot>"}}
    edit_json(tmp_path / "tokenizer_config.json", chat_template=stale, **extra)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), read_settings(tmp_path)
    assert ours.templates == theirs.chat_template == tokenizer.chat_template
    assert ours.named_tokens == theirs.special_tokens_map
    assert {"<image>", "<eot>"} <= {*ours.special_texts}
