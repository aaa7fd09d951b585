"""The routes that change a server's model."""

import json
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

from support.adapters import write_adapter
from support.checkpoints import Recipe, write_checkpoint
from support.servers import MODEL, threaded, threaded_proxy, wait_for
from support.training import RECIPE, trained_copy
from tailrace import InvalidArgumentError, TurbomindEngineConfig, pipeline
from tailrace._http import limits
from tailrace._http.access import ADAPTER_PATHS, TRAINING_PATHS
from tailrace.proxy.nodes import Route
from tailrace.server.settings import ServerSettings

IDS = list(range(5, 105))
BINARY = {"Content-Type": "application/octet-stream"}
ENDLESS = {"input_ids": [5], "max_tokens": 50_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def allowed(tmp_path_factory):
    top = tmp_path_factory.mktemp("allowed")
    trained_copy(write_checkpoint(top / "first", Recipe(**RECIPE)), top / "second")
    for seed, name in enumerate(("a", "b")):
        write_adapter(top / name, Recipe(**RECIPE), rank=4, seed=seed)
    return top


@pytest.fixture(scope="module")
def losses(allowed):
    """Of each model and adapter, from an ordinary load."""
    config = TurbomindEngineConfig(device="cpu", num_threads=1, adapters={name: allowed / name for name in "ab"})
    with pipeline(allowed / "first", config) as first, pipeline(allowed / "second", config) as second:
        found = {name: first.get_ppl(IDS, adapter_name=name) for name in "ab"}
        found |= {"first": first.get_ppl(IDS), "second": second.get_ppl(IDS)}
    assert len({round(loss, 3) for [loss] in found.values()}) == 4
    return {name: pytest.approx(loss, abs=1e-5) for name, [loss] in found.items()}


def training(allowed, **settings):
    return threaded(allowed / "first", enable_training_routes=True, allowed_weight_folders=[str(allowed)], **settings)


@pytest.fixture
def server(allowed, tmp_path_factory, monkeypatch):
    spool = tmp_path_factory.mktemp("spool")
    monkeypatch.setattr(tempfile, "tempdir", str(spool))
    with training(allowed) as served:
        yield served
        wait_for(lambda: not any(spool.iterdir()))


def loss(served, model=MODEL):
    return served.answer("/get_ppl", input=IDS, model=model)["ppl"]


def change(served, path, /, status=200, **fields):
    response = served.http.post(path, json=fields)
    assert response.status_code == status, response.text
    return response.text


def models(served):
    return [card["id"] for card in served.http.get("/v1/models").json()["data"]]


def health(served):
    response = served.http.get("/health")
    assert response.status_code == 200
    return response.json()["status"]


def test_the_routes_are_off_without_their_flags(allowed):
    with threaded(allowed / "first") as served:
        for path in (*TRAINING_PATHS, *ADAPTER_PATHS):
            assert "--enable-" in change(served, path, 501)
        assert served.http.post("/update_weights", content=b"x" * 2**20, headers=BINARY).status_code == 501
        assert served.http.get("/is_sleeping").json() == {"is_sleeping": False}
    with threaded(allowed / "first", enable_adapter_routes=True, allowed_weight_folders=[str(allowed)]) as served:
        change(served, "/v1/load_lora_adapter", lora_name="a", lora_path=str(allowed / "a"))
        change(served, "/sleep", 501)
    with threaded(allowed / "first", enable_training_routes=True) as served:
        assert "--allowed-weight-folders" in change(served, "/update_weights", 403, model_path=str(allowed / "second"))
    for lone in ({"enable_adapter_routes": True}, {"allowed_weight_folders": [str(allowed)]}):
        with pytest.raises(InvalidArgumentError, match="--allowed-weight-folders"):
            ServerSettings(**lone)


def test_only_the_operator_may_change_the_model(server, allowed):
    for path in (*TRAINING_PATHS, *ADAPTER_PATHS):
        for headers in ({"User-Agent": "Mozilla/5.0"}, {"X-Forwarded-For": "192.0.2.1"}):
            assert server.http.post(path, headers=headers).status_code == 403
    adapter = {"lora_name": "a", "lora_path": str(allowed / "a")}
    with training(allowed, api_keys=["first", "second"]) as served:
        for key, status in (("wrong", 401), ("second", 403)):
            served.http.headers["x-api-key"] = key
            for path in (*TRAINING_PATHS, *ADAPTER_PATHS):
                change(served, path, status, **adapter)
            assert served.http.post("/update_weights", content=b"x", headers=BINARY).status_code == status
        served.http.headers["x-api-key"] = "first"
        change(served, "/sleep")


def test_sleep_aborts_requests_and_refuses_new_ones(server, losses):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.answer, "/generate", **ENDLESS)
        wait_for(lambda: server.metric("num_requests_running"))
        change(server, "/sleep?level=2&tags=weights")
        assert running.result()["meta_info"]["finish_reason"] == {"type": "abort"}
    for tag in ("weights", "kv_cache"):
        assert (health(server), server.http.get("/is_sleeping").json()) == ("sleeping", {"is_sleeping": True})
        assert "asleep" in change(server, "/generate", 503, input_ids=IDS, stream=True)
        assert server.answer("/tokenize", prompt="river")["count"]
        change(server, f"/wakeup?tags={tag}")
    assert (health(server), loss(server)) == ("healthy", losses["first"])
    for path in ("/sleep?level=3", "/sleep?level=x", "/sleep?mode=keep", "/wakeup?tags=cache"):
        change(server, path, 400)


def test_a_level_or_tags_in_the_body_are_not_ignored(server):
    assert "/sleep?level=" in change(server, "/sleep", 400, level=2)
    change(server, "/sleep?level=2", level=2)
    assert "/wakeup?tags=" in change(server, "/wakeup", 400, tags=["weights"])
    assert health(server) == "sleeping"


def test_a_reset_forgets_prefixes(server):
    def cached():
        usage = server.answer("/v1/completions", prompt=IDS, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert (cached(), cached()) == (0, 64)
    change(server, "/reset_prefix_cache")
    assert cached() == 0


def test_an_update_waits_for_requests_while_the_server_answers(server, allowed, losses):
    with ThreadPoolExecutor() as pool:
        with server.send("/generate", **ENDLESS):
            wait_for(lambda: server.metric("num_requests_running"))
            update = pool.submit(change, server, "/update_weights", model_path=str(allowed / "second"), finished=True)
            wait_for(lambda: any(Path(tempfile.tempdir).iterdir()))
            assert health(server) == "healthy"
            assert not update.done()
        assert json.loads(update.result())["is_serving"]
    assert loss(server) == losses["second"]


@pytest.mark.parametrize("path", ["/update_weights", "/sleep"])
def test_a_change_does_not_split_a_list_that_runs_in_turns(allowed, path):
    fields = {"max_tokens": 3000, "ignore_eos": True, "temperature": 1, "seed": 1}
    update = {"model_path": str(allowed / "second"), "finished": True}
    with training(allowed, engine={"max_batch_size": 1}, max_concurrent_requests=1) as served:
        expected = served.answer("/generate", input_ids=IDS, **fields)["output_ids"]
        served.wait_until_idle()
        with ThreadPoolExecutor() as pool:
            running = pool.submit(served.answer, "/generate", input_ids=[IDS] * 8, **fields)
            wait_for(lambda: served.metric("num_requests_running"))
            change(served, path, **update if path == "/update_weights" else {})
            replies = running.result()
    assert all(reply["output_ids"] == expected[: len(reply["output_ids"])] for reply in replies)
    assert replies[-1]["meta_info"]["finish_reason"]["type"] == ("abort" if path == "/sleep" else "length")


def test_an_update_comes_in_bodies_of_safetensors(server, allowed, losses, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    tensors = [(name, each.float()) for name, each in load_file(allowed / "second/model.safetensors").items()]
    for part in (tensors[::2], tensors[1::2]):
        response = server.http.post("/update_weights", content=save(dict(part)), headers=BINARY)
        assert not response.json()["is_serving"]
        assert health(server) == "updating"
        assert "unfinished" in change(server, "/generate", 503, input_ids=[5])
    change(server, "/update_weights", finished=True)
    assert loss(server) == losses["second"]
    first = {name: each for file in allowed.glob("first/*.safetensors") for name, each in load_file(file).items()}
    assert server.http.post("/update_weights?finished=true", content=iter([save(first)]), headers=BINARY).is_success
    assert loss(server) == losses["first"]


def test_a_bad_body_changes_nothing(server, allowed, losses, monkeypatch):
    whole = (allowed / "second/model.safetensors").read_bytes()
    for body, words in ((b"", "the body"), (whole[:-9], "the body"), (save({"x": torch.ones(2)}), "`x`")):
        response = server.http.post("/update_weights?finished=true", content=body, headers=BINARY)
        assert (response.status_code, words in response.text) == (400, True), response.text
    monkeypatch.setattr(limits, "UPLOAD_HEADER_BYTES", 0)
    for body in (whole * 5, iter([whole] * 5)):
        assert server.http.post("/update_weights", content=body, headers=BINARY).status_code == 413
    head = f"POST /update_weights?finished=true HTTP/1.1\r\nContent-Length: {len(whole)}\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as leaving:
        leaving.sendall(f"{head}Content-Type: application/octet-stream\r\n\r\n".encode() + whole[:-9])
        wait_for(lambda: any(Path(tempfile.tempdir).iterdir()))
    assert "octet-stream" in change(server, "/update_weights", 400, serialized_named_tensors="gAQ=", finished=True)
    assert "no weights" in change(server, "/update_weights", 400)
    assert loss(server) == losses["first"]


def test_only_safetensors_in_allowed_folders_are_read(server, allowed, losses, tmp_path):
    outside = trained_copy(allowed / "first", tmp_path)
    (allowed / "link").symlink_to(outside)
    for name in ("links", "pickles", "mixed"):
        (allowed / name).mkdir()
    (allowed / "links/model.safetensors").symlink_to(outside / "model.safetensors")
    for name in ("pickles", "mixed"):
        torch.save(load_file(outside / "model.safetensors"), allowed / name / "pytorch_model.bin")
    (allowed / "mixed/stray.safetensors").write_bytes(save({"x": torch.ones(2)}))
    ways_out = (outside, allowed / "link", allowed / "links", allowed / ".." / outside.name, "owner/model", "a\0b")
    refusals = [(path, 403, "--allowed-weight-folders") for path in ways_out]
    refusals += [(allowed / "pickles", 400, "save_pretrained"), (allowed / "absent", 400, "as a folder")]
    for path, status, words in refusals:
        assert words in change(server, "/update_weights", status, model_path=str(path), finished=True)
        assert words in change(server, "/v1/load_lora_adapter", status, lora_name="a", lora_path=str(path))
    assert "`x`" in change(server, "/update_weights", 400, model_path=str(allowed / "mixed"), finished=True)
    refusal = change(server, "/v1/load_lora_adapter", 400, lora_name="a", lora_path=str(allowed / "second"))
    assert str(allowed / "second") in refusal
    assert loss(server) == losses["first"]


def test_adapters_come_and_go_in_the_list_and_the_metrics(server, allowed, losses):
    change(server, "/v1/load_lora_adapter", lora_name="mine", lora_path=str(allowed / "a"))
    assert (models(server), loss(server, "mine")) == ([MODEL, "mine"], losses["a"])
    assert 'adapter="mine"' in server.http.get("/metrics").text
    other = {"lora_path": str(allowed / "b")}
    assert "load_inplace" in change(server, "/v1/load_lora_adapter", 400, lora_name="mine", **other)
    assert "own name" in change(server, "/v1/load_lora_adapter", 400, lora_name=MODEL, **other)
    change(server, "/v1/load_lora_adapter", lora_name="mine", load_inplace=True, **other)
    assert loss(server, "mine") == losses["b"]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.answer, "/generate", model="mine", **ENDLESS)
        wait_for(lambda: server.metric("num_requests_running"))
        change(server, "/v1/unload_lora_adapter", lora_name="mine")
        assert server.metric("num_requests_running") == 1
        change(server, "/sleep")
        assert running.result()["meta_info"]["finish_reason"] == {"type": "abort"}
    change(server, "/wakeup")
    assert models(server) == [MODEL]
    assert 'adapter="mine"' not in server.http.get("/metrics").text
    change(server, "/get_ppl", 404, model="mine", input=IDS)
    change(server, "/v1/unload_lora_adapter", 404, lora_name="mine")


def test_a_proxy_follows_its_servers_adapters_and_passes_over_sleepers(allowed, losses):
    with (
        threaded_proxy() as proxy,
        training(allowed, proxy_url=proxy.url) as one,
        training(allowed, proxy_url=proxy.url) as other,
    ):
        wait_for(lambda: len(proxy.nodes.by_url) == 2)
        change(one, "/v1/load_lora_adapter", lora_name="mine", lora_path=str(allowed / "a"))
        wait_for(lambda: models(proxy) == [MODEL, "mine"])
        assert loss(proxy, "mine") == losses["a"]
        change(one, "/v1/unload_lora_adapter", lora_name="mine")
        assert models(proxy) == [MODEL]
        change(proxy, "/sleep", 404)
        change(other, "/sleep")
        assert loss(proxy) == losses["first"]
        wait_for(lambda: proxy.nodes.by_url[other.url].is_resting)
        assert {proxy.nodes.choose(Route(MODEL, [], None), []).url for _ in range(20)} == {one.url}
        assert proxy.http.post("/nodes/remove", params={"node_url": other.url}).is_success
        assert list(proxy.nodes.by_url) == [one.url]


def test_an_embedding_model_says_that_it_cannot_change(real_model):
    with threaded(real_model("sentence-transformers/all-MiniLM-L6-v2"), enable_training_routes=True) as served:
        assert "only a model that generates" in change(served, "/sleep", 400)
        assert (health(served), served.pipe.is_sleeping) == ("healthy", False)
        for call in (served.pipe.sleep, lambda: served.pipe.load_adapter("a", "owner/name")):
            with pytest.raises(InvalidArgumentError, match="only a model that generates"):
                call()
