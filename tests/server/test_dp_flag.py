"""`--dp` is `--replicas` under LMDeploy's name."""

import argparse

import pytest

from tailrace import InvalidArgumentError
from tailrace.cli import serve


@pytest.fixture
def started(monkeypatch, tmp_path):
    """Gives the count of replicas that some flags start, or None for a single server."""
    counts = []
    monkeypatch.setattr(serve, "_start_log", lambda arguments: None)
    monkeypatch.setattr("tailrace.proxy.replicas.run", lambda _, __, wanted, *rest: counts.append(wanted.replicas))
    monkeypatch.setattr("tailrace.server.running.run", lambda *arguments: counts.append(None))
    (tmp_path / "config.json").write_text("{}")

    def start(*flags):
        parser = argparse.ArgumentParser()
        serve.add_arguments(parser)
        serve.main(parser.parse_args(["api_server", str(tmp_path), "--server-port", "0", *flags]))
        return counts.pop()

    return start


def test_dp_counts_replicas(started):
    assert started("--dp", "3") == 3
    assert started("--dp", "1") is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dp", "0"], "--dp is 0"),
        (["--dp", "2", "--replicas", "3"], "give one of them"),
        (["--dp", "2", "--enable-abort-handling"], "does not go with"),
        (["--dp", "2", "--ep", "2"], "attention data parallel"),
        (["--dp", "2", "--enable-training-routes"], "would serve the model as it first was"),
    ],
)
def test_a_bad_dp_is_refused(started, flags, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        started(*flags)
