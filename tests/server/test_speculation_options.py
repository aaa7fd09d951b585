"""LMDeploy's interface to speculation, and what a server makes of several tokens in one update."""

import json
import logging
import re
import subprocess
import sys
from unittest import mock

import pytest

import tailrace
from support.checkpoints import write_checkpoint
from support.drafter_checkpoints import DRAFTERS, TARGET, write_drafter
from support.fixed_drafts import fixed_drafts
from support.mock_hub import mock_hub
from support.scripted import call, scripted, write_model
from support.servers import MODEL, Served, environment, launched, said, threaded
from tailrace import CheckpointError, InvalidArgumentError, SpeculativeConfig, TurbomindEngineConfig, cli, pipeline
from tailrace.cli import model_flags

SMALL = {"device": "cpu", "session_len": 256, "cache_max_entry_count": 16}
SECRET = list(range(100, 160))
POSITIONS = re.compile(r'^lmdeploy:spec_decode_per_position_accept_rate\{.*position="(\d+)".*\} (\S+)$', re.MULTILINE)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"), TARGET)


@pytest.fixture(scope="module")
def dflash(tmp_path_factory):
    return write_drafter(tmp_path_factory.mktemp("dflash"), DRAFTERS["dflash"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


def loaded(folder, config):
    with pipeline(folder, TurbomindEngineConfig(**SMALL), None, "INFO", None, False, config) as pipe:
        return pipe._runner.info


def parsed(*words):
    return cli._parser("tailrace").parse_args(cli._as_parsed(list(map(str, words))))


def command(*words, env=None):
    words = [sys.executable, "-m", "tailrace", *map(str, words)]
    return subprocess.run(words, env=env or environment(), input="", capture_output=True, text=True, timeout=120)


def positions(server):
    return {int(position): float(rate) for position, rate in POSITIONS.findall(server.http.get("/metrics").text)}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((None,), "method is None; set it to one of 'lookup'"),
        (("", "folder"), "method is ''"),
        (("eagle3",), "'eagle3' needs a drafter"),
        (("lookup", "folder"), "'lookup' takes no drafter"),
        (("none", "folder"), "'none' takes no drafter"),
        (("none", "", 3), "'none' makes no drafts"),
        (("lookup", "", 0), "num_speculative_tokens is 0; set it to None or an integer from 1 to 15"),
        (("lookup", "", 16), "num_speculative_tokens is 16"),
        (("eagle", 5), "model is 5"),
        (("eagle3", "folder", None, 8), "'eagle3' drafts no blocks"),
        (("dflash", "folder", None, 1), "dflash_block_size is 1"),
    ],
)
def test_a_bad_config_says_why(fields, message):
    with pytest.raises(InvalidArgumentError, match=message):
        SpeculativeConfig(*fields)


def test_what_a_load_refuses(tiny, tmp_path):
    changed = SpeculativeConfig("lookup")
    changed.model = tmp_path
    for config, error, message in (
        ({"method": "lookup"}, InvalidArgumentError, "set it to None or a SpeculativeConfig"),
        (changed, InvalidArgumentError, "takes no drafter"),
        (SpeculativeConfig("hy3_mtp"), InvalidArgumentError, "hy3_mtp"),
        (SpeculativeConfig("medusa", tmp_path), InvalidArgumentError, "medusa"),
        (
            SpeculativeConfig("eagle", tmp_path / "absent"),
            CheckpointError,
            "cannot use the drafter: there is no folder",
        ),
    ):
        with pytest.raises(error, match=message):
            loaded(tiny, config)


def test_a_load_says_what_it_uses(target, dflash, caplog, monkeypatch):
    def told(config):
        caplog.clear()
        info = loaded(target, config)
        [record] = (record for record in caplog.records if record.getMessage().startswith("speculation: "))
        assert record.getMessage().startswith(f"speculation: {info.speculation or 'none'}")
        return info, record.levelno

    none, _ = told(SpeculativeConfig("none"))
    assert (none.speculation, none.max_drafts) == ("", 0)
    usual, level = told(None)
    assert (usual.speculation, level) == ("look-up", logging.INFO)
    assert told(SpeculativeConfig("lookup", num_speculative_tokens=2))[0].max_drafts == 2
    drafted, level = told(SpeculativeConfig("dflash", dflash, 2, 5))
    assert (drafted.speculation, drafted.max_drafts, level) == ("DFlash and look-up", 4, logging.WARNING)
    assert "num_speculative_tokens has no effect" in caplog.text
    assert drafted.weight_bytes > none.weight_bytes
    monkeypatch.setenv("TAILRACE_SPECULATION", "off")
    off, _ = told(SpeculativeConfig("dflash", dflash))
    assert (off.speculation, off.weight_bytes) == ("", none.weight_bytes)
    assert "TAILRACE_SPECULATION" in caplog.text
    monkeypatch.setenv("TAILRACE_SPECULATION", "never")
    with pytest.raises(InvalidArgumentError, match="TAILRACE_SPECULATION"):
        loaded(target, None)


@pytest.mark.parametrize("words", [["chat"], ["inspect"], ["serve", "api_server"]], ids=" ".join)
def test_the_flags(words):
    flags = {"draft-model": "a/b", "num-draft-tokens": 3, "dflash-block-size": 8}
    given = [f"--speculative-{name}={value}" for name, value in flags.items()]
    arguments = parsed(*words, "model", "--speculative-algorithm", "dflash", *given)
    assert model_flags.speculative_config(arguments) == SpeculativeConfig("dflash", "a/b", 3, 8)
    assert model_flags.speculative_config(parsed(*words, "model")) is None
    for flag in given:
        with pytest.raises(InvalidArgumentError, match=f"{flag.partition('=')[0]} needs a method"):
            model_flags.speculative_config(parsed(*words, "model", flag))


def test_inspect_counts_the_drafter(target, dflash):
    def report(*flags):
        result = command("inspect", target, "--gpu-memory=24GB", *flags, env=environment(TAILRACE_DEVICE=""))
        assert result.returncode == 0, result.stdout + result.stderr
        return re.search("^speculation: (.*)", result.stdout, re.M)[1], float(
            re.search(r"; weights (\S+) MB", result.stdout)[1]
        )

    usual, alone = report()
    drafted, together = report("--speculative-algorithm=dflash", "--speculative-draft-model", dflash)
    size = float(re.fullmatch(r"DFlash and look-up; the drafter is (\S+) MB of rank 0's weights", drafted)[1])
    assert usual == "look-up"
    assert size > 0.5
    assert together == pytest.approx(alone + size, abs=0.2)


def test_a_drafter_from_the_hub(target, tmp_path):
    published = write_drafter(tmp_path / "published", DRAFTERS["eagle3"])
    (published / "training_state.pt").write_text("unused")
    with mock_hub("owner/drafter", published, tmp_path / "cache") as hub:
        flags = ["--device=cpu", "--speculative-algorithm=eagle3", "--speculative-draft-model=owner/drafter"]
        result = command("chat", target, *flags, "--download-dir", tmp_path / "downloads", env=hub.environment)
    assert result.returncode == 0, result.stderr
    assert "speculation: EAGLE-3" in result.stderr
    assert sorted(hub.sent) == ["config.json", "pytorch_model.bin"]
    assert list(tmp_path.glob("downloads/*/snapshots/*/pytorch_model.bin"))


def test_a_config_file_reaches_the_engine(target, dflash, tmp_path):
    settings = {"speculative-algorithm": "dflash", "speculative_draft_model": str(dflash)}
    (tmp_path / "server.yaml").write_text(json.dumps(settings | {"speculative-num-draft-tokens": 5}))
    with launched(target, "--config", tmp_path / "server.yaml", "--speculative-num-draft-tokens=3") as server:
        assert "speculation: DFlash and look-up, with up to 3 drafts a step" in server.log.read_text()
        assert list(positions(server)) == [0, 1, 2]


def test_a_child_server_takes_the_config(tiny):
    config = SpeculativeConfig("lookup", num_speculative_tokens=2)
    engine = TurbomindEngineConfig(**SMALL)
    with tailrace.serve(tiny, MODEL, backend_config=engine, server_port=0, speculative_config=config) as client:
        server = Served(int(client.api_server_url.rpartition(":")[2]))
        with server.http:
            assert positions(server) == {0: 0, 1: 0}


def test_replicas_get_the_drafter_by_its_whole_path(target, dflash, monkeypatch):
    pytest.importorskip("ray")
    from tailrace.proxy import replicas

    monkeypatch.chdir(dflash.parent)
    flags = ["--speculative-algorithm=dflash", f"--speculative-draft-model={dflash.name}", "--device=cpu"]
    arguments = parsed("serve", "api_server", target, "--replicas=2", "--server-port=0", *flags)
    with mock.patch.object(replicas, "run") as run, mock.patch("tailrace.cli.serve._start_log"):
        arguments.action(arguments)
    monkeypatch.chdir(target)
    with run.call_args.args[4]() as pipe:
        assert pipe._runner.info.speculation == "DFlash and look-up"


@pytest.fixture
def replaying(tiny):
    """A server with two keys, whose every reply is SECRET."""
    with fixed_drafts(), threaded(tiny, api_keys=["first", "second"]) as server:
        dispatcher = server.pipe._runner.dispatcher
        submit = dispatcher.submit

        def replay(jobs, sink):
            for job in jobs:
                job.request.replayed_tokens = SECRET
            submit(jobs, sink)

        dispatcher.submit = replay
        server.http.headers["Authorization"] = "Bearer first"
        yield server


def test_the_metrics_and_the_counts_of_tokens(replaying):
    assert replaying.metric("spec_decode_mean_accept_length") == replaying.metric("spec_decode_mean_accept_rate") == 0
    prompt = [*SECRET[:30], 7, *SECRET[31:], 8]
    fields = {"max_tokens": 60, "logprobs": 1, "return_token_ids": True, "stream_options": {"include_usage": True}}
    *chunks, last = replaying.answer("/v1/completions", prompt=prompt, stream=True, **fields)
    gains = [choice for chunk in chunks for choice in chunk["choices"] if choice["token_ids"]]
    assert [token for gain in gains for token in gain["token_ids"]] == SECRET
    assert [len(gain["logprobs"]["token_logprobs"]) for gain in gains] == [len(gain["token_ids"]) for gain in gains]
    replaying.wait_until_idle()
    assert last["usage"]["completion_tokens"] == replaying.metric("generation_tokens_total") == 60
    assert replaying.metric("iter_token_latency_count") == 59

    stats = replaying.pipe._runner.engine.stats()
    rounds, drafts, accepted = stats.draft_rounds, stats.draft_tokens, stats.accepted_drafts
    assert 0 < rounds < accepted < drafts
    for name, value in {
        "num_drafts_total": rounds,
        "num_draft_tokens_total": drafts,
        "num_accepted_tokens_total": accepted,
        "num_accepted_tokens_per_pos_total": accepted,
        "mean_accept_rate": accepted / drafts,
        "mean_accept_length": 1 + accepted / rounds,
    }.items():
        assert replaying.metric(f"spec_decode_{name}") == pytest.approx(value), name
    assert positions(replaying) == {at: count / rounds for at, count in enumerate(stats.accepted_by_position)}
    assert f'spec_decode_num_drafts_total{{engine="0",model_name="{MODEL}"}}' in replaying.http.get("/metrics").text


def test_no_draft_crosses_keys(replaying):
    replaying.answer("/v1/completions", prompt=SECRET * 2, max_tokens=60)
    accepted = replaying.metric("spec_decode_num_accepted_tokens_total")
    assert accepted >= 40
    replaying.http.headers["Authorization"] = "Bearer second"
    assert replaying.answer("/v1/completions", prompt=[7], max_tokens=60)["usage"]["completion_tokens"] == 60
    assert replaying.metric("spec_decode_num_accepted_tokens_total") == accepted


def test_the_load_generator_warns_of_drafts_for_random_prompts(tiny, tmp_path):
    (tmp_path / "prompts").write_text('{"prompt": "the"}\n')
    warning = "start it with --speculative-algorithm none"
    flags = ["--num-prompts=2", "--input-len=8", "--output-len=200"]
    with fixed_drafts(), threaded(tiny) as server:
        assert warning in command("bench", "serve", server.url, *flags).stderr
        assert not command("bench", "serve", server.url, *flags, "--output-len=1").stderr
        assert not command("bench", "serve", server.url, *flags, "--prompts", tmp_path / "prompts").stderr


def test_a_parsed_reply_is_the_same_however_its_tokens_come(tiny):
    tool = {"name": "ls", "parameters": {"type": "object"}}

    def answers(server):
        fields = {"tools": [{"type": "function", "function": tool}], "logprobs": True, "stop": ["END"]}
        chat = server.answer("/v1/chat/completions", messages=said(), **fields)
        [choice] = chat["choices"]
        calls = [each["function"] for each in choice["message"].pop("tool_calls")]
        plain = server.answer("/v1/chat/completions", messages=said(), stop=["END"])["usage"]
        response = server.answer("/v1/responses", input="Hello", tools=[{"type": "function", **tool}], top_logprobs=1)
        texts = [item["content"] for item in response["output"] if item["type"] == "message"]
        return choice, calls, chat["usage"], plain, texts, response["usage"]

    with scripted(tiny, {"enable_prefix_caching": False}) as server:
        server.script.text = f"<think>The END is near.</think>I will look.{call('ls', path='é')}So it ENDs here."
        expected = answers(server)
        assert expected[3]["completion_tokens_details"]["reasoning_tokens"] > 0
        assert expected[4][0][0]["logprobs"]
        for server.script.together in (2, 3, 7, 16):
            assert answers(server) == expected, server.script.together
