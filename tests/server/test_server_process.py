"""The server as an operator meets it: its command line, keys, TLS, health, metrics, signals and clients."""

import json
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import pytest

import lmdeploy
import tailrace
from support.checkpoints import Recipe, write_checkpoint
from support.gpus import needs_gpu
from support.servers import MODEL, environment, events, launched, said, threaded, wait_for
from support.text_folders import edit_json
from tailrace import GenerationConfig, TurbomindEngineConfig
from tailrace.cli.load_generator import Target, Task, measure

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), Recipe(positions=60_000))


@pytest.fixture(scope="module")
def server(folder):
    settings = {"api_keys": ["first", "second"], "allow_origins": ["https://page.test"]}
    with threaded(folder, **settings) as served:
        served.http.headers["Authorization"] = "Bearer first"
        yield served


def command(*words, given=""):
    line = [sys.executable, "-m", "tailrace", *map(str, words)]
    return subprocess.run(line, input=given, capture_output=True, text=True, timeout=120, env=environment())


@pytest.mark.parametrize("ranks", [[], ["--devices", "0,0,0,0"]], ids=["present", "four"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def test_lmdeploy_s_command_line_serves_glm4(tmp_path, where, ranks):
    folder = write_checkpoint(tmp_path, Recipe("glm4", heads=8))
    line = ["--backend", "turbomind", "--model-name", "chatglm4", "--tp", "4", "--server-port", "10000"]
    line += ["--cache-max-entry-count", "0.1", *ranks]
    with launched(folder, *line, program="lmdeploy", TAILRACE_DEVICE=where) as server:
        assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["chatglm4"]
        fields = {"model": "chatglm4", "messages": said(), "max_tokens": 6, "temperature": 0}
        whole = server.answer(CHAT, **fields)["choices"][0]["message"]["content"]
        chunks = server.answer(CHAT, **fields, stream=True)
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == whole != ""
        wait_for(lambda: server.log.read_text().count(f"POST {CHAT} 200") == 2)
        log = server.log.read_text()
        assert "only this machine can connect" in log
        assert "4 ranks" in log or not ranks
    config = TurbomindEngineConfig(device=where, tp=4, devices=[0] * 4 if ranks else None, cache_max_entry_count=0.1)
    with tailrace.pipeline(folder, config) as pipe:
        assert whole == pipe(said(), GenerationConfig(max_new_tokens=6)).text


def test_real_clients_on_smollm2(smollm2):
    question = said("What is the capital of France?")
    with threaded(smollm2, {"session_len": 256}) as server:
        fields = {"model": MODEL, "messages": question, "max_tokens": 12, "extra_body": {"temperature": 0}}
        assert "Paris" in server.openai().chat.completions.create(**fields).choices[0].message.content
        with server.anthropic().messages.stream(**fields) as stream:
            assert "Paris" in "".join(stream.text_stream)


def test_real_clients_on_smolvlm(smolvlm):
    from support.images import data_url, image_part, photograph, saved, user
    from support.mock_servers import serving

    picture, asked = saved(photograph("chelsea.png")), "What animal is this?"
    with threaded(smolvlm, {"session_len": 2048}) as server, serving(lambda request: request.reply(picture)) as host:
        fields = {"model": MODEL, "max_tokens": 8, "extra_body": {"temperature": 0}}
        messages = [user(image_part(data_url(picture), max_dynamic_patch=1), asked)]
        reply = server.openai().chat.completions.create(messages=messages, **fields)
        assert "cat" in reply.choices[0].message.content.lower()
        source = {"type": "base64", "media_type": "image/png", "data": data_url(picture).partition(",")[2]}
        counted = server.anthropic().messages.count_tokens(
            model=MODEL, messages=[user({"type": "image", "source": source}, asked)]
        )
        assert counted.input_tokens > reply.usage.prompt_tokens > 64
        assert server.post(CHAT, messages=[user(image_part(f"{host.url}/cat.png"), asked)]).status_code == 400
        assert not host.seen


def test_images_come_only_from_where_the_operator_allows(tmp_path):
    from support.images import blotches, data_url, image_part, saved, user
    from support.mock_servers import serving
    from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint

    folder, picture = write_vision_checkpoint(tmp_path / "model", VisionRecipe()), saved(blotches(0))
    (tmp_path / "open").mkdir()
    for path in (tmp_path / "open" / "a.png", tmp_path / "b.png"):
        path.write_bytes(picture)
    allowed = {"allowed_media_domains": ["127.0.0.1"], "allowed_media_folders": [str(tmp_path / "open")]}
    with threaded(folder, **allowed) as server, serving(lambda request: request.reply(picture)) as host:
        wanted = server.pipe([user(image_part(blotches(0)), "What?")], GenerationConfig(max_new_tokens=5)).text
        fields = {"temperature": 0, "max_tokens": 5, "max_output_tokens": 5, "request_output_len": 5}
        for url in (data_url(picture), f"{host.url}/a.png", str(tmp_path / "open" / "a.png")):
            chat = server.answer(CHAT, messages=[user(image_part(url), "What?")], n=2, **fields)
            assert [choice["message"]["content"] for choice in chat["choices"]] == [wanted] * 2
        assert len(host.seen) == 1
        assert server.answer("/v1/chat/interactive", prompt="What?", image_url=url, **fields)["text"] == wanted
        block = {"type": "image", "source": {"type": "url", "url": f"{host.url}/a.png"}}
        assert server.answer("/v1/messages", messages=[user(block, "What?")], **fields)["content"][0]["text"] == wanted
        response = server.answer(
            "/v1/responses", input=[user({"type": "input_image", "image_url": url}, "What?")], **fields
        )
        assert response["output"][0]["content"][0]["text"] == wanted
        for prompt in ({"prompt": "the"}, {"input_ids": [300]}):
            assert server.answer("/generate", image_data=url, **prompt, **fields)["meta_info"]["prompt_tokens"] > 16
        for url in (str(tmp_path / "b.png"), data_url(picture[:99])):
            assert server.post(CHAT, messages=[user(image_part(url))]).json()["param"] == "messages"


def test_keys_guard_all_but_health_and_keep_their_owners_apart(server):
    for path, status in (("/health", 200), ("/", 200), ("/v1/models", 401), ("/metrics", 401), ("/healthy", 401)):
        assert server.http.get(path, headers={"Authorization": "Bearer firs"}).status_code == status
    assert server.anthropic("second").messages.count_tokens(model=MODEL, messages=said()).input_tokens

    def cached(key):
        reply = server.openai(key).chat.completions.create(model=MODEL, messages=said("river " * 200), max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    def remembered(key):
        client = tailrace.APIClient(server.url, key)
        [reply] = client.chat_interactive_v1("Hi", session_id=1, interactive_mode=True, request_output_len=2)
        return reply["history_tokens"] > 0

    for shared in (cached, remembered):
        assert list(map(shared, ("first", "second", "first"))) == [False, False, True]
    assert tailrace.APIClient(server.url).available_models is None


def test_cors(server):
    def allowed(origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        return server.http.options(CHAT, headers=asking).status_code == 200

    assert (allowed("https://page.test"), allowed("https://other.test")) == (True, False)
    body = {"model": MODEL, "messages": said(), "max_tokens": 2, "stream": True}
    for key in ("first", "wrong"):
        response = server.http.post(
            CHAT, json=body, headers={"Origin": "https://page.test", "Authorization": f"Bearer {key}"}
        )
        assert response.headers["access-control-allow-origin"] == "https://page.test"


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "num_requests_succeeded", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "iter_token_latency_count", "request_generation_tokens_sum"]
    names += [f"request_{stage}_time_seconds_sum" for stage in ("queue", "prefill", "decode")]
    names.append("e2e_request_latency_seconds_sum")
    before = list(map(server.metric, names))
    usage = server.answer(CHAT, messages=said(), n=2, max_tokens=10, ignore_eos=True)["usage"]
    *counts, queue, prefill, decode, whole = (
        server.metric(name) - old for name, old in zip(names, before, strict=True)
    )
    assert counts == [2 * usage["prompt_tokens"], 20, 2, 2, 2, 18, 20]
    assert min(queue, prefill) > 0
    assert queue + prefill + decode == pytest.approx(whole)


def test_health_tells_of_a_stopped_engine(folder):
    with threaded(folder, disable_metrics=True, disable_fastapi_docs=True) as server:
        assert [server.http.get(path).status_code for path in ("/health", "/metrics", "/")] == [200, 404, 404]
        server.pipe.close()
        assert server.http.get("/health").status_code == server.post(CHAT, messages=said()).status_code == 503


def test_sampling_defaults_come_from_the_generation_config(folder, tmp_path):
    edit_json(tmp_path / "generation_config.json", top_k=1, max_new_tokens=1)
    with threaded(folder, generation_config=str(tmp_path)) as server:

        def variety(**fields):
            choices = server.answer(CHAT, messages=said(), n=4, max_tokens=20, seed=1, **fields)["choices"]
            return len({choice["message"]["content"] for choice in choices})

        assert (variety(), variety(top_k=50)) == (1, 4)


def test_sigterm_lets_requests_finish_and_a_second_ends_them(folder):
    def rest_of(connection):
        with connection, connection.makefile("rb") as file:
            return events(file.read().decode())[-1]

    with launched(folder, "--max-batch-size", 1, "--threads", 1) as server:
        fields = {"messages": said(), "stream": True, "ignore_eos": True}
        blocker = server.send(CHAT, **fields)
        blocker.recv(1)
        brief = server.send(CHAT, max_tokens=5, **fields)
        wait_for(lambda: server.metric("num_requests_waiting") == 1)
        endless = server.send(CHAT, **fields)
        wait_for(lambda: server.metric("num_requests_waiting") == 2)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: "giving 3 requests" in server.log.read_text())
        blocker.close()
        assert rest_of(brief)["choices"][0]["finish_reason"] == "length"
        endless.recv(1)
        server.process.send_signal(signal.SIGTERM)
        assert rest_of(endless)["code"] == 503
        assert server.process.wait(60) == 0


def test_mistakes_are_reported_before_the_model_loads(tmp_path):
    def complaint(*flags):
        result = command("serve", "api_server", tmp_path, "--server-port", 0, *flags)
        assert result.returncode == 1
        return result.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in complaint("--server-port", taken.getsockname()[1])
    assert "SSL_CERTFILE" in complaint("--ssl")
    assert "--tool-call-parser is 'none'" in complaint("--tool_call_parser", "none")
    assert "'somewhere' is not a server's address" in complaint("--proxy-url", "somewhere")


def test_tls_and_dotted_flags(folder, tmp_path):
    import trustme

    authority, pem = trustme.CA(), str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    flags = ["--ssl", "--hf-overrides.max_position_embeddings", 320, "--cache-block-seq-len", 128]
    with launched(folder, *flags, SSL_CERTFILE=pem, SSL_KEYFILE=pem) as server:
        listed = httpx.get(f"https://127.0.0.1:{server.port}/v1/models", verify=context, trust_env=False)
        assert listed.json()["data"][0]["max_model_len"] == 320
        assert "cache_block_seq_len" in server.log.read_text()
        assert "anyone who can reach" not in server.log.read_text()


def test_serve_returns_a_client(folder, tmp_path):
    from lmdeploy.serve.openai.api_client import APIClient

    where = {"backend_config": TurbomindEngineConfig(device="cpu"), "server_name": "127.0.0.1", "server_port": 0}
    with lmdeploy.serve(folder, "mine", api_keys="a,b", **where) as client:
        assert isinstance(client, APIClient)
        assert lmdeploy.client(client.api_server_url, "b").available_models == ["mine"]
        [whole] = client.completions_v1("mine", "the river", seed=1, ignore_eos=True)
        chunks = client.completions_v1("mine", "the river", seed=1, ignore_eos=True, stream=True)
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["choices"][0]["text"]
        assert whole["usage"]["completion_tokens"] == 16
        assert next(client.chat_completions_v1("other", said()))["code"] == 404
    with pytest.raises(tailrace.CheckpointError, match="config"):
        tailrace.serve(tmp_path, **where)


def test_the_console(server):
    result = command("serve", "api_client", server.url, "--api-key", "first", given="Hello\n\nend\nexit\n")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.strip()
    assert "API key" in command("serve", "api_client", server.url).stderr


@pytest.mark.parametrize("route", [[], ["--chat"]], ids=["completions", "chat"])
def test_the_load_generator_holds_conversations(server, route):
    hits = server.metric("prefix_cache_hit_tokens_total")
    flags = ["--api-key", "first", "--num-prompts", 2, "--shared-len", 9, "--input-len", 9, "--output-len", 4, "--json"]
    turns = ["--turns", 3, "--turn-len", 9, "--pause", 0.01]
    figures = json.loads(command("bench", "serve", server.url, *flags, *turns, *route).stdout)
    assert (figures["requests"], figures["failed"], figures["output_tokens"]) == (6, 0, 24)
    assert 0 < figures["cached_input_tokens"] == server.metric("prefix_cache_hit_tokens_total") - hits
    assert "give --turns" in command("bench", "serve", server.url, "--pause", 1).stderr


def test_the_load_generator(server, tmp_path):
    before = server.metric("prompt_tokens_total")
    flags = ["--api-key", "first", "--num-prompts", 9, "--concurrency", 4, "--input-len", 5, "--output-len", 30]
    figures = json.loads(command("bench", "serve", f"{server.url}/v1", *flags, "--chat", "--json").stdout)
    assert (figures["requests"], figures["failed"], figures["output_tokens"]) == (9, 0, 270)
    assert figures["input_tokens"] == server.metric("prompt_tokens_total") - before
    assert 0 < figures["first_token_ms"]["p50"] <= figures["first_token_ms"]["p99"] <= figures["request_ms"]["p99"]
    figures, [error] = measure(Target(server.url, api_key="first"), [Task("the", 3), Task("", 3)], 1, rate=1000)
    assert (figures["requests"], figures["failed"]) == (1, 1)
    assert "prompt is empty" in error
    (tmp_path / "prompts").write_text('{"prompt": "the", "max_tokens": 7}\n')
    table = command("bench", "serve", server.url, "--api-key", "first", "--prompts", tmp_path / "prompts").stdout
    assert ["output", "tokens", "7"] in map(str.split, table.splitlines())
