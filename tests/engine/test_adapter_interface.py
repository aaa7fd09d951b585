"""How adapters are named, chosen and refused: in the pipeline, on the command line and over HTTP."""

import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import PEFT_PREFIX, write_adapter
from support.checkpoints import Recipe, write_checkpoint
from support.matching import open_engine
from support.servers import MODEL, free_port, said, threaded
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import (
    CheckpointError,
    GenerationConfig,
    InvalidArgumentError,
    PytorchEngineConfig,
    TailraceError,
    TurbomindEngineConfig,
    cli,
    pipeline,
)
from tailrace._loading.hub import adapter_folders
from tailrace.server.service import Service
from tailrace.server.settings import ServerSettings

RECIPE = Recipe()
LIMITS = {"device": "cpu", "session_len": 128, "max_batch_size": 4, "cache_max_entry_count": 16}
SHORT = GenerationConfig(max_new_tokens=6, ignore_eos=True)
UP = f"{PEFT_PREFIX}model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), RECIPE)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return {name: write_adapter(tmp_path_factory.mktemp(name), RECIPE, len(name)) for name in ("sql", "poetry")}


@pytest.fixture(scope="module")
def pipe(folder, adapters):
    with pipeline(folder, PytorchEngineConfig(adapters=adapters, **LIMITS)) as opened:
        yield opened


def test_every_call_takes_an_adapter_name(pipe):
    names = [None, "sql", "poetry"]
    alone = [pipe("Hello", SHORT, adapter_name=name).token_ids for name in names]
    assert len({tuple(ids) for ids in alone}) == 3
    assert [reply.token_ids for reply in pipe(["Hello"] * 3, SHORT, adapter_name=names)] == alone
    assert pipe.chat("Hello", gen_config=SHORT, adapter_name="sql").response.token_ids == alone[1]
    streamed = pipe.stream_infer("Hello", gen_config=SHORT, adapter_name="poetry")
    assert [token for piece in streamed for token in piece.token_ids] == alone[2]
    ids = [5, 6, 7, 8]
    loss = torch.nn.functional.cross_entropy(pipe.get_logits(ids, adapter_name="sql")[0, :-1], torch.tensor(ids[1:]))
    assert pipe.get_ppl(ids, adapter_name="sql") == pytest.approx([loss.item()], rel=1e-4)
    assert pipe.get_ppl(ids) != pytest.approx([loss.item()], rel=1e-2)


def test_an_unknown_name_fails_its_request_alone(pipe):
    good, bad = pipe(["Hello"] * 2, SHORT, adapter_name=["sql", "prose"])
    assert (good.finish_reason, bad.finish_reason, bad.error_code) == ("length", "error", "invalid_request")
    assert "'prose', but the adapters are poetry, sql" in bad.error_message
    with pytest.raises(InvalidArgumentError, match="adapter_name has 1 items for 2 prompts"):
        pipe(["Hello"] * 2, adapter_name=["sql"])


def test_the_memory_plan_counts_adapters(folder, pipe, adapters):
    stored = sum((at / "adapter_model.safetensors").stat().st_size for at in adapters.values())
    with open_engine(folder) as plain:
        assert pipe._runner.info.weight_bytes - plain.info.weight_bytes == pytest.approx(stored, rel=0.05)


def test_an_adapter_is_a_model_over_http(folder, adapters):
    greedy = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    engine = {"adapters": adapters, "session_len": 128}
    with threaded(folder, engine) as server:
        entries = server.http.get("/v1/models").json()["data"]
        assert [(entry["id"], entry["parent"]) for entry in entries] == [
            (MODEL, None),
            ("sql", MODEL),
            ("poetry", MODEL),
        ]
        assert server.http.get("/v1/models/sql").json() == entries[1]
        assert [entry["id"] for entry in server.http.get("/anthropic/v1/models").json()["data"]] == [MODEL, *adapters]
        for model in (MODEL, *adapters):
            name = None if model == MODEL else model
            wanted = server.pipe("Hello", SHORT, adapter_name=name).text
            chat = server.answer("/v1/chat/completions", model=model, messages=said(), **greedy)
            assert (chat["model"], chat["choices"][0]["message"]["content"]) == (model, wanted)
            assert server.answer("/v1/messages", model=model, messages=said(), **greedy)["content"][0]["text"] == wanted
            reply = server.answer("/v1/responses", model=model, input="Hello", max_output_tokens=6, **greedy)
            assert (reply["model"], reply["output"][0]["content"][0]["text"]) == (model, wanted)
            turn = server.answer(
                "/v1/chat/interactive", prompt="Hello", adapter_name=name, request_output_len=6, **greedy
            )
            assert turn["text"] == wanted
            bare = server.answer("/v1/completions", model=model, prompt="Hello", **greedy)["choices"][0]["text"]
            assert bare == server.pipe("Hello", SHORT, adapter_name=name, do_preprocess=False).text
        assert server.post("/v1/completions", model="prose", prompt="Hello").status_code == 404
        refusal = server.post("/v1/chat/interactive", prompt="Hello", adapter_name="prose")
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (404, "adapter_name")
        with pytest.raises(InvalidArgumentError, match="both named 'sql'"):
            Service(server.pipe, ServerSettings(served_name="sql"))


def test_the_console_talks_to_the_first_adapter(folder, adapters, monkeypatch, capsys):
    def reply(*words):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
        monkeypatch.setattr("tailrace.cli.chat.GenerationConfig", lambda **_: SHORT)
        assert cli._main("tailrace", ["chat", str(folder), "--device", "cpu", *map(str, words)]) == 0
        return capsys.readouterr().out

    named = [f"{name}={at}" for name, at in adapters.items()]
    assert reply("--adapters", *named) == reply("--adapters", adapters["sql"]) != reply()


def test_a_missing_folder_is_named():
    with pytest.raises(CheckpointError, match="adapter 'a': there is no folder /no/such/place"):
        adapter_folders({"a": "/no/such/place"})


def test_nodes_must_have_the_same_adapters(folder, adapters, tmp_path):
    other = write_adapter(tmp_path, RECIPE, len("sql"), seed=1)

    def start(rank, adapter, address):
        nodes = {"tp": 2, "nnodes": 2, "node_rank": rank, "dist_init_addr": address}
        config = TurbomindEngineConfig(adapters={"sql": adapter}, **LIMITS, **nodes)
        with pipeline(folder, config) as pipe:
            return pipe("Hello", SHORT, adapter_name="sql").token_ids

    with ThreadPoolExecutor(2) as pool:
        address = f"127.0.0.1:{free_port()}"
        for node in [pool.submit(start, rank, at, address) for rank, at in enumerate([adapters["sql"], other])]:
            with pytest.raises(TailraceError, match=r"adapters.*sql \(fingerprint"):
                node.result()
        address = f"127.0.0.1:{free_port()}"
        first, second = (pool.submit(start, rank, other, address) for rank in range(2))
        with pipeline(folder, TurbomindEngineConfig(adapters={"sql": other}, **LIMITS)) as pipe:
            assert first.result() == pipe("Hello", SHORT, adapter_name="sql").token_ids
        assert isinstance(second.exception(), SystemExit)


def pair(module, outputs=384, inputs=256, rank=4):
    return {f"{module}.lora_A.weight": torch.zeros(rank, inputs), f"{module}.lora_B.weight": torch.zeros(outputs, rank)}


@pytest.mark.parametrize(
    ("fields", "tensors", "cause"),
    [
        ({"peft_type": "IA3"}, {}, '`peft_type` is "IA3", but Tailrace runs plain LoRA'),
        ({"use_dora": True}, {}, "`use_dora` is true"),
        ({"modules_to_save": ["lm_head"]}, {}, "`modules_to_save`"),
        ({"bias": "lora_only"}, {f"{UP}.base_layer.bias": torch.ones(384)}, "base_layer.bias` is not"),
        ({"lora_bias": True}, {}, "`lora_bias`"),
        ({"layer_replication": [[0, 1]]}, {}, "`layer_replication`"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, {}, "`target_parameters`"),
        ({"peft_version": "1.0.0", "next_years_config": {"beta": 1}}, {}, "`next_years_config`"),
        ({"init_lora_weights": "pissa"}, {}, "changes the base model's weights"),
        ({"lora_alpha": "large"}, {}, "`lora_alpha`.*should be a number"),
        ({"rank_pattern": {"(": 4}}, {}, "regular expression"),
        ({"alpha_pattern": {"(.?){30000}": 4}}, {}, "large repeats"),
        (
            {"rank_pattern": {"(.*.*)*x": 4, "up_proj": 5}},
            {},
            r"should be \[5, 256\], since `rank_pattern.up_proj` is 5",
        ),
        ({}, pair(UP, inputs=512), r"has shape \[4, 512\].*trained on this model"),
        ({}, pair(UP, outputs=100), r"lora_B.weight` has shape \[100, 4\]"),
        ({"rank_pattern": {"0.mlp.up_proj": 1025}}, pair(UP, rank=1025), "has rank 1025, and the most is 1024"),
        ({}, pair(UP.replace(".0.", ".2.")), "adapts none of this decoder's down_proj, .* in layers 0 to 1"),
        ({}, pair(f"{PEFT_PREFIX}lm_head"), "lm_head.lora_A.weight` adapts none"),
        ({}, pair(UP.replace("model.layers", "vision_model.encoder.layers")), "vision_model.* adapts none"),
        ({}, pair(UP.replace("mlp", "mlp.experts.3")), "experts.3.* adapts none"),
        ({}, pair(UP.removeprefix(PEFT_PREFIX)), "is the second for `model.layers.0.mlp.up_proj`"),
        ({}, {f"{PEFT_PREFIX}model.embed_tokens.lora_embedding_A": torch.zeros(4, 9)}, "lora_embedding_A` is not"),
        ({}, {f"{UP}.lora_magnitude_vector": torch.zeros(384)}, "lora_magnitude_vector` is not"),
        ({}, {f"{UP}.lora_A.weight": None}, "lacks its other half"),
        ({}, {f"{UP}.lora_A.weight": torch.zeros(4, 256, dtype=torch.int32)}, "has type I32"),
    ],
)
def test_what_we_do_not_run_is_refused_by_name(fields, tensors, cause, folder, tmp_path):
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    write_adapter(tmp_path, RECIPE, 4)
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    changed = {name: half.clone() for name, half in (load_file(weights) | tensors).items() if half is not None}
    save_file(changed, weights)
    with pytest.raises(CheckpointError, match=f"Cannot use the adapter 'mine'.*{cause}"):
        pipeline(folder, TurbomindEngineConfig(adapters={"mine": tmp_path}, **LIMITS))


def test_a_folder_that_lacks_a_file_is_refused(folder, tmp_path):
    write_adapter(tmp_path, RECIPE, 4)
    for file in ("adapter_model.safetensors", "adapter_config.json"):
        (tmp_path / file).unlink()
        with pytest.raises(CheckpointError, match=f"adapter 'mine'.* has n.* {file}"):
            pipeline(folder, TurbomindEngineConfig(adapters={"mine": tmp_path}, **LIMITS))


def test_xcomposer_takes_adapters_only_without_its_own(tmp_path):
    recipe = VisionRecipe("vl", Recipe("internlm2"))
    folder = write_vision_checkpoint(tmp_path / "model", recipe)
    settings = {"adapters": {"mine": write_adapter(tmp_path / "adapter", recipe.decoder, 4)}, **LIMITS}
    with pytest.raises(CheckpointError, match=r"adapter 'mine'.*Partial LoRA"):
        pipeline(folder, TurbomindEngineConfig(**settings))
    with pipeline(folder, TurbomindEngineConfig(language_model_only=True, **settings)) as pipe:
        assert pipe.get_ppl([5, 6, 7], adapter_name="mine") != pipe.get_ppl([5, 6, 7])
