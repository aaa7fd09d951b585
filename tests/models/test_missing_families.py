"""`tailrace inspect` names what Tailrace lacks for the well-known families that it cannot run."""

import json

import pytest

from tailrace import cli


@pytest.fixture
def problem(tmp_path, capsys):
    def of_the_config(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert cli._main("tailrace", ["inspect", str(tmp_path), "--device", "cpu"]) == 1
        (line,) = (line for line in capsys.readouterr().out.splitlines() if "config.json: `" in line)
        return line

    return of_the_config


@pytest.mark.parametrize(
    ("model_type", "name", "lacks"),
    [
        ("deepseek_v32", "DeepSeek-V3.2", "indexer"),
        ("deepseek_v4", "DeepSeek-V4", "compressed caches"),
        ("glm_moe_dsa", "GLM-5", "indexer"),
        ("nemotron_h", "Nemotron", "Mamba-2"),
    ],
)
def test_a_family(model_type, name, lacks, problem):
    line = problem(model_type=model_type)
    assert f"cannot run {name}" in line
    assert lacks in line
