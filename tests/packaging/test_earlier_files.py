"""What commit 93efabd wrote still opens whole. Nothing in earlier/ may be made again by later code."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import tailrace
from support.manual import EARLIER
from support.matching import MEAN_KL_LIMITS
from tailrace import _core
from tailrace.proxy.node_file import keep_nodes
from tailrace.proxy.nodes import Nodes

PROMPT = "A river runs to the sea."


@pytest.mark.parametrize("packing", ["awq", "gptq"])
def test_a_quantised_checkpoint_gives_the_logits_that_it_gave(packing, tmp_path, monkeypatch):
    has_same_kernels = "avx2" in _core.cpu_kernel_paths()
    if has_same_kernels:
        monkeypatch.setenv("TAILRACE_KERNELS", "avx2")
    shutil.unpack_archive(EARLIER / f"{packing}.zip", tmp_path)
    config = tailrace.TurbomindEngineConfig(device="cpu", model_format=packing, session_len=64, cache_max_entry_count=4)
    with np.load(EARLIER / "logits.npz") as stored, tailrace.pipeline(tmp_path, config) as pipe:
        ids, expected = stored["ids"].tolist(), stored[packing]
        assert tailrace.Tokenizer(tmp_path).encode(PROMPT) == ids
        [found] = np.asarray(pipe.get_logits([ids]))
    if has_same_kernels:
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)
    assert np.mean(_core.divergences(expected, found)[0]) < MEAN_KL_LIMITS["awq on the CPU"]


def test_a_template_file_keeps_every_field():
    path = EARLIER / "template.json"
    stored = json.loads(path.read_bytes())
    assert dataclasses.asdict(tailrace.ChatTemplateConfig.from_json(path)).items() >= stored.items()


def test_a_proxy_s_file_keeps_every_node(tmp_path, monkeypatch):
    path = EARLIER / "proxy-8000.json"
    (tmp_path / "tailrace").mkdir()
    shutil.copy(path, tmp_path / "tailrace")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    nodes = Nodes("min_expected_latency", 90)
    keep_nodes(nodes, 8000)
    found = [{"url": node.url, "models": node.models, "speed": node.speed} for node in nodes.by_url.values()]
    assert found == json.loads(path.read_bytes())["nodes"]
