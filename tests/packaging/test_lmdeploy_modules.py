"""The modules that LMDeploy's benchmarks import."""

import argparse
import csv
import logging

import pytest
from lmdeploy.cli.utils import ArgumentHelper, DefaultsAndTypesHelpFormatter, get_speculative_config
from lmdeploy.profiler import Profiler, Session
from lmdeploy.utils import get_logger, get_model, is_bf16_supported

from tailrace import InvalidArgumentError, SpeculativeConfig


def test_the_profiler_counts_only_whole_replies(tmp_path, capsys):
    profiler = Profiler(True, [50, 100])
    for status, wanted in ((Session.SUCCESS, 5), (Session.SUCCESS, 6), (Session.FAIL, 5)):
        session = profiler.new_session(10, wanted)
        for count in (0, 1, 2, 5):
            session.tick(count)
        session.ts = [0.0, 1.0, 1.5, 3.0]
        session.finish(status)
    profiler.elapsed_time = 4.0
    profiler.compute_metrics()
    assert (profiler.success, profiler.input_throughput, profiler.output_throughput) == (1, 2.5, 1.25)
    assert (profiler.e2e_mean, profiler.ttft_mean, profiler.tpot_mean, profiler.itls_stat) == (3, 1, 0.5, (1, 1.5))
    profiler.summarize("A title", [("Concurrency", 7)])
    assert ["Concurrency", "7"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    for size in (1, 2):
        profiler.save_csv(tmp_path / "runs.csv", [("bs", size)])
    rows = csv.DictReader((tmp_path / "runs.csv").read_text().splitlines())
    assert [(row["bs"], row["mean_tpot_ms"]) for row in rows] == [("1", "500.000"), ("2", "500.000")]


def test_the_flags_have_lmdeploy_s_defaults():
    parser = argparse.ArgumentParser(formatter_class=DefaultsAndTypesHelpFormatter)
    assert ArgumentHelper.tp(parser).dest == "tp"
    ArgumentHelper.async_(parser)
    ArgumentHelper.model_format(parser, default="hf")
    ArgumentHelper.add_spec_group(parser)
    arguments = parser.parse_args(["--tp", "2", "--speculative-algorithm", "none"])
    assert (arguments.tp, arguments.async_, arguments.model_format) == (2, 1, "hf")
    assert get_speculative_config(arguments) == SpeculativeConfig("none", None)
    assert "no effect" in parser.format_help()


def test_get_logger_writes_each_line_once(tmp_path):
    assert get_logger("lmdeploy") is logging.getLogger("tailrace")
    for _ in range(2):
        logger = get_logger("a-benchmark", tmp_path / "log", log_formatter="%(message)s")
    logger.info("a line")
    for handler in logger.handlers[:]:
        logger.removeHandler(handler)
        handler.close()
    assert (tmp_path / "log").read_text() == "a line\n"


def test_the_other_utilities(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert get_model(str(tmp_path)) == str(tmp_path)
    with pytest.raises(InvalidArgumentError, match="HF_TOKEN"):
        get_model(str(tmp_path), token="secret")
    assert is_bf16_supported("cpu")
    with pytest.raises(InvalidArgumentError, match="device_type"):
        is_bf16_supported("ascend")
    with pytest.raises(ImportError, match="FlattenedTensorBucket"):
        from lmdeploy.utils import FlattenedTensorBucket  # noqa: F401
