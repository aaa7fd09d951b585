"""`--config FILE` gives what the same flags would, or names the line at fault."""

import pytest

from tailrace import InvalidArgumentError, cli
from tailrace.cli import serve


@pytest.fixture
def parse(tmp_path):
    def parse(text, *words, command="api_server", encoding="utf-8"):
        if text is not None:
            (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
            words = ("--config", str(tmp_path / "a.yaml"), *words)
        return vars(cli._parser("tailrace").parse_args(cli._as_parsed(["serve", command, *words]))) | {"config": None}

    return parse


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("server_port: 010\nserver-name: 0.0.0.0\n--tp: '2'", "--server-port 10 --server-name 0.0.0.0 --tp 2"),
        ("model-name: no\nrevision: 1.10\napi-keys: [007, 1e3]", "--model-name no --revision 1.10 --api-keys 007 1e3"),
        ("model-name:\n- a\n- 12:30\ndrain-seconds: 1e3", "--model-name a 12:30 --drain-seconds 1000"),
        ("ssl: yes\nenable-prefix-caching: Off\nlog-level: info", "--ssl --no-enable-prefix-caching --log-level INFO"),
        ("no-enable-prefix-caching: true\nenable-metrics: false", "--no-enable-prefix-caching --disable-metrics"),
        ("api-keys: [pa$word, '$A', $5]", "--api-keys pa$word $A $5"),
        ("disable-head-shortlist: true\ndevices: [0, 1]", "--disable-head-shortlist --devices 0,1"),
        (
            "devices: 0,1\nadapters: {a: x, b: y}\nallow-origins: '*'",
            "--devices 0,1 --adapters a=x b=y --allow-origins *",
        ),
        (
            "hf-overrides: {a: {b: 1e3, c: [True, null, '1', yarn]}}",
            '--hf-overrides {"a":{"b":1000.0,"c":[true,null,"1","yarn"]}}',
        ),
    ],
)
def test_a_file_gives_what_its_flags_give(parse, text, flags):
    assert parse(f"model: m\n{text}") == parse(None, "m", *flags.split())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(parse, encoding):
    assert parse("model: 模型\r\ntp: 2\r\n", encoding=encoding) == parse(None, "模型", "--tp", "2")


def test_the_command_line_wins_even_with_a_default_s_value(parse):
    text = "model: a\napi-keys: [old]\nlog-level: INFO\ntp: 2\nenable-prefix-caching: false"
    flags = ["--api-keys", "new", "--log-level", "WARNING", "--enable-prefix-caching", "b"]
    assert parse(text, *flags) == parse(None, *flags, "--tp", "2")


def test_a_folder_may_start_with_a_tilde_as_in_a_shell(parse, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    given = parse("model: m\nallowed-media-folders: [~/a]\ngeneration-config: ~/b\nmodel-name: ~/c")
    flags = "--allowed-media-folders /home/me/a --generation-config /home/me/b --model-name ~/c"
    assert given == parse(None, "m", *flags.split())


@pytest.mark.parametrize("flag", ["--config", "--api-keys-file"])
def test_a_tilde_that_names_no_user_is_a_missing_file(flag):
    with pytest.raises(InvalidArgumentError, match=r"~typo\.txt.*No such file"):
        serve.server_settings(cli._parser("tailrace").parse_args(["serve", "proxy", flag, "~typo.txt"]))


def test_a_proxy_takes_its_own_flags_alone(parse):
    given = parse("server-port: 9\nstrategy: random\ndisable-cache-status: true", command="proxy")
    assert given == parse(None, "--server-port=9", "--strategy=random", "--disable-cache-status", command="proxy")
    with pytest.raises(InvalidArgumentError, match="serve proxy` has no setting 'model'"):
        parse("model: m", command="proxy")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sever_port: 1", "line 2: .* 'sever_port'; did you mean 'server-port'"),
        ("config: b.yaml", "no setting 'config'"),
        ("server-port: 1\nserver_port: 2", "line 3: server-port sets what line 2 has set"),
        ("session-len: 1e3", "session-len is '1e3'; set it to a whole number"),
        ("tp: [1, 2]", "tp has a list"),
        ("ssl: maybe", "true or false"),
        ("dtype: half", "one of auto"),
        ("api-keys:", "api-keys has no value"),
        ("api-keys: []", "empty list"),
        ("api-keys: secret,other", r"write a list as \[a, b\]"),
        ("api-keys: ${secret}", "none is expanded"),
        ("api-keys: $secret_2", "none is expanded"),
        ("api-keys: sk-$(secret)", "none is expanded"),
        ("download-dir: $HOME/models", "none is expanded"),
        ('proxy-url: "http://$HOST:8000"', "none is expanded"),
        ("adapters: [a=$HOME/a]", "none is expanded"),
        ("api-keys: >-\n  secret\n  other", r"write a list as \[a, b\]"),
        ("api-keys: !secret x", "YAML tag"),
        ("api-keys: *secret", "line 2: this is not YAML"),
        ("api-keys: [secret", "not YAML"),
        ("revision: a\n  tp 2", "runs on into the next line"),
        ("---\ntp: 2", "single document"),
        ("hf-overrides: {a: no}", "hf-overrides.a is 'no'; write true, false"),
        ("hf-overrides: {a: 1, a: 2}", "'a' twice"),
        ("hf-overrides: &a {a: *a}", "cannot be read"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_quoted(parse, text, message):
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        parse(f"model: m\n{text}")
    assert "secret" not in str(caught.value).partition("a.yaml")[2]


def test_a_file_that_gives_nothing_is_an_error(parse, tmp_path):
    for text, message in (("# Nothing.", "no settings"), ("tp=2", "`flag: value`")):
        with pytest.raises(InvalidArgumentError, match=message):
            parse(text, "m")
    with pytest.raises(InvalidArgumentError, match="No such file"):
        parse(None, "m", "--config", str(tmp_path / "absent"))


def test_the_model_may_follow_its_name_but_is_never_taken_from_a_file_s_names(parse, capsys):
    assert parse(None, "--model-name", "a", "m", "--tp", "2") == parse(None, "m", "--model-name", "a", "--tp", "2")
    with pytest.raises(SystemExit):
        parse("model-name: [a, b]")
    assert "give MODEL" in capsys.readouterr().err
