"""A real Prometheus, set up by deploy/prometheus.yml, scrapes a server under load and answers the dashboard."""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.adapters import write_adapter
from support.checkpoints import Recipe, write_checkpoint
from support.manual import ROOT
from support.servers import MODEL, PATIENCE_SECONDS, free_port, said, threaded, threaded_proxy

DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
RECIPE = Recipe(layers=1)
KEY = "sk-scraper"

pytestmark = pytest.mark.skipif(not shutil.which("prometheus") and not os.environ.get("CI"), reason="needs Prometheus")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), RECIPE)
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), RECIPE, rank=4)
    with threaded(folder, {"adapters": {"sql": adapter}}, api_keys=[KEY]) as served:
        served.http.headers["x-api-key"] = KEY
        yield served


@contextlib.contextmanager
def under_load(served):
    stop = threading.Event()

    def ask(model):
        # One token over and over gives look-up something to draft.
        fields = {"messages": said("a river " * 50), "max_tokens": 24, "logit_bias": {"70": 100}}
        while not stop.wait(0.02):
            served.answer("/v1/chat/completions", model=model, **fields)

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(ask, model) for model in (MODEL, "sql")]
        try:
            yield
        finally:
            stop.set()
    for caller in callers:
        caller.result()


@contextlib.contextmanager
def scraping(served, folder):
    config = (ROOT / "deploy/prometheus.yml").read_text()
    (folder / "prometheus.yml").write_text(config.replace("23333", str(served.port)).replace("5s", "1s"))
    (folder / "tailrace-key").write_text(f"{KEY}\n")
    address = f"127.0.0.1:{free_port()}"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with (
        subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as client,
    ):
        try:
            yield client
        finally:
            process.kill()


def series(prometheus, query, model=MODEL):
    """Those with a number. A ratio or a quantile of nothing is NaN, which Grafana leaves blank."""
    query = query.replace("$__rate_interval", "1m").replace("$model", model)
    try:
        response = prometheus.get("/query", params={"query": query})
    except httpx.ConnectError:
        return []
    assert response.status_code in (200, 503), f"{query}: {response.text}"
    results = response.json()["data"]["result"] if response.is_success else []
    return [result["metric"] for result in results if math.isfinite(float(result["value"][1]))]


@pytest.mark.parametrize("through_proxy", [False, True], ids=["server", "proxy"])
def test_every_query_returns_data(server, through_proxy, tmp_path):
    front = threaded_proxy(server.url, api_keys=[KEY]) if through_proxy else contextlib.nullcontext(server)
    with front as served, scraping(served, tmp_path) as prometheus, under_load(served):
        deadline, empty = time.monotonic() + PATIENCE_SECONDS, QUERIES
        while empty := [query for query in empty if not series(prometheus, query)]:
            assert time.monotonic() < deadline, empty
            time.sleep(1)
        assert [query for query in QUERIES if series(prometheus, query, "another")] == []
        for query in (query for query in QUERIES if "lmdeploy:adapter_" in query):
            assert {labels["adapter"] for labels in series(prometheus, query)} == {"sql", "(no adapter)"}
        metric, label = re.fullmatch(
            r"label_values\((.*), (.*)\)", DASHBOARD["templating"]["list"][1]["query"]
        ).groups()
        assert prometheus.get(f"/label/{label}/values", params={"match[]": metric}).json()["data"] == [MODEL]
