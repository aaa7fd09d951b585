"""A server or proxy is closed unless it is opened: its address, other sites' pages, its keys, and its own page.

Nothing here listens beyond loopback. For other addresses the decision is tested, with no socket.
"""

import asyncio
import base64
import hashlib
import html.parser
import json
import re

import httpx
import psutil
import pytest

import lmdeploy
import tailrace
from support import mock_servers
from support.servers import MODEL, said, serving, smallest_model, threaded, threaded_proxy
from tailrace import cli
from tailrace._http import listening
from tailrace._http.upstream import bearer
from tailrace.cli.serve import server_settings
from tailrace.proxy import membership, replicas
from tailrace.proxy.app import make_app
from tailrace.proxy.nodes import Nodes
from tailrace.server import child
from tailrace.server.keys import VARIABLE, find_keys
from tailrace.server.settings import ServerSettings

CHAT = "/v1/chat/completions"
BRIEF = {"model": MODEL, "messages": said(), "max_tokens": 1}
NODE = {"url": "http://127.0.0.1:1", "status": {"models": ["m"]}}  # Never called: no request is sent on.
BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64)"}
PAGE = "https://page.test"


@pytest.fixture(autouse=True)
def _no_keys_from_outside(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with threaded(smallest_model(tmp_path_factory.mktemp("model"), 256), allow_terminate_by_client=True) as served:
        yield served


@pytest.fixture(scope="module")
def proxy(server):
    with threaded_proxy(server.url) as served:
        yield served


@pytest.fixture(params=["server", "proxy"])
def either(request):
    return request.getfixturevalue(request.param)


def decided(path, headers=None, peer="127.0.0.1", own="127.0.0.1", **settings):
    """What a proxy with no nodes answers to `peer`, on its address `own`."""
    app = make_app(Nodes("random", 90), ServerSettings(**settings), membership.router)

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(peer, 5))) as client:
            method, body = ("POST", NODE) if path.endswith(("add", "remove", "terminate")) else ("GET", None)
            return await client.request(method, f"http://{own}:8000{path}", json=body, headers=headers)

    return asyncio.run(ask())


@pytest.mark.parametrize("command", [["api_server", "MODEL"], ["proxy"]])
@pytest.mark.parametrize("program", ["tailrace", "lmdeploy"])
def test_only_a_key_or_an_address_opens_a_command(program, command, monkeypatch, tmp_path, caplog):
    def settings(*flags):
        return server_settings(cli._parser(program).parse_args(["serve", *command, *map(str, flags)]))

    assert listening.is_loopback(settings())
    listening.tell_who_can_connect(settings())
    assert caplog.messages == [
        "only this machine can connect; to let others in, pass --server-name 0.0.0.0 and --api-keys"
    ]
    assert not listening.is_loopback(settings("--server-name", "0.0.0.0"))
    assert listening.is_loopback(settings("--server-name", "127.0.0.1", "--api-keys", "k"))
    (tmp_path / "keys").write_text("k\n")
    keyed = [settings("--api-keys", "k"), settings("--api-key", "k"), settings("--api-keys-file", tmp_path / "keys")]
    monkeypatch.setenv(VARIABLE, "k")
    for each in (*keyed, settings()):
        assert (each.api_keys, listening.is_loopback(each)) == (["k"], program == "tailrace")
    with pytest.raises(tailrace.InvalidArgumentError, match="an address to listen on"):
        settings("--server-name", "")


@pytest.mark.parametrize("module", [tailrace, lmdeploy])
def test_only_a_key_or_an_address_opens_serve(module, monkeypatch):
    monkeypatch.setattr(child, "start_server", lambda opener, settings: settings)
    assert listening.is_loopback(module.serve("MODEL"))
    assert listening.is_loopback(module.serve("MODEL", api_keys=[]))
    assert module.serve("MODEL", None, "turbomind", None, None, "0.0.0.0", 1).server_name == "0.0.0.0"
    keyed = [module.serve("MODEL", api_keys="a, b")]
    monkeypatch.setenv(VARIABLE, "a,b")
    for settings in (*keyed, module.serve("MODEL")):
        assert (settings.api_keys, listening.is_loopback(settings)) == (["a", "b"], module is tailrace)


def test_another_site_s_page_has_no_effect(either, server, monkeypatch):
    signals, before = [], server.metric("prompt_tokens_total")
    monkeypatch.setattr("tailrace.server.app.os.kill", lambda *arguments: signals.append(arguments))
    for origin in (PAGE, "null", f"http://127.0.0.1:{either.port + 1}"):
        for kind in ({}, {"Content-Type": "text/plain"}, {"Content-Type": "application/json"}):
            refusal = either.http.post(CHAT, content=json.dumps(BRIEF), headers={"Origin": origin} | kind)
            assert (refusal.status_code, "--allow-origins" in refusal.text) == (403, True)
        preflight = either.http.options(CHAT, headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
        assert (preflight.status_code, "access-control-allow-origin" in preflight.headers) == (403, False)
    assert either.http.get("/v1/models", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    # An image's request has no Origin, and to 0.0.0.0 or a private address no Sec-Fetch-Site either.
    for marks in ({"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"}, {"Referer": PAGE}, BROWSER):
        assert either.http.get("/terminate", headers=marks).status_code == 403
        assert either.http.get("/nodes/terminate_all", headers=marks).status_code == 403
        assert either.http.get("/", headers=marks).status_code == 200
    assert (signals, server.metric("prompt_tokens_total")) == ([], before)
    assert either.http.post(CHAT, json=BRIEF, headers={"Origin": either.url} | BROWSER).status_code == 200
    assert (server.http.get("/terminate").status_code, len(signals)) == (200, 1)


def test_on_loopback_only_loopback_names_are_answered(either):
    for host in ("localhost", "LOCALHOST.:1", "127.0.0.2:80", "[::1]:23333", "0.0.0.0:23333", "app.localhost"):
        assert either.http.get("/v1/models", headers={"Host": host}).status_code == 200, host
    for host in ("page.test", "localhost.page.test", "127.0.0.1.page.test:80", "192.0.2.1", "[", "notlocalhost"):
        for origin in ({}, {"Origin": f"http://{host}"}):
            refusal = either.http.post("/nodes/add", json={"url": either.url}, headers={"Host": host} | origin)
            assert (refusal.status_code, "--allowed-hosts" in refusal.text) == (403, True), host


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({"allowed_hosts": ["LLM.test:8443"]}, {"Host": "llm.test"}, 200),
        ({"allowed_hosts": ["llm.test"]}, {"Origin": "https://llm.test"}, 200),  # The reverse proxy rewrote Host.
        ({"allowed_hosts": ["llm.test"]}, {"Host": "page.test"}, 403),
        ({"allowed_hosts": ["*"]}, {"Host": "any.test"}, 200),
        ({"allowed_hosts": ["*"]}, {"Origin": PAGE}, 403),
        ({"server_name": "0.0.0.0"}, {"Host": "service.test"}, 200),
        ({"server_name": "0.0.0.0"}, {"Host": "page.test", "Origin": "http://page.test"}, 403),
        ({"server_name": "0.0.0.0"}, {"Host": "192.0.2.1", "Origin": "http://192.0.2.1"}, 200),
        ({"server_name": "0.0.0.0", "allowed_hosts": ["llm.test"]}, {"Host": "service.test"}, 403),
        ({"server_name": "0.0.0.0", "allow_origins": [PAGE]}, {"Host": "service.test", "Origin": PAGE}, 200),
        ({"allow_origins": ["HTTPS://Page.test:443/"]}, {"Origin": PAGE}, 200),
        ({"allow_origins": ["*"]}, {"Origin": PAGE, "Host": "page.test"}, 403),
        ({"allow_credentials": True}, {"Origin": PAGE}, 403),
    ],
)
def test_the_operator_chooses_the_names_and_the_pages(settings, headers, status):
    response = decided("/v1/models", headers, **settings)
    assert response.status_code == status
    assert ("access-control-allow-origin" in response.headers) == (status == 200 and "allow_origins" in settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allow_origins": [PAGE, "*"], "allow_credentials": True}, "wildcard"),
        ({"allow_origins": ["null"], "allow_credentials": True}, "wildcard"),
        ({"allow_origins": ["page.test"]}, "an origin such as"),
        ({"allow_origins": ["https://*.page.test"]}, "an origin such as"),
        ({"allowed_hosts": [PAGE]}, "no scheme"),
        ({"trusted_proxies": ["nginx"]}, "an IP address"),
        ({"allow_nodes_from": ["10.0.0.0/8"], "api_keys": ["k"]}, "with no key"),
    ],
)
def test_settings_that_would_mislead_are_refused(settings, message):
    with pytest.raises(tailrace.InvalidArgumentError, match=message):
        ServerSettings(**settings)


@pytest.mark.parametrize("path", ["/nodes/add", "/nodes/remove", "/nodes/terminate", "/nodes/terminate_all"])
def test_who_may_change_the_nodes_of_an_open_proxy(path):
    def status(peer, headers=None, **settings):
        return decided(path, headers, peer, "192.0.2.1", server_name="0.0.0.0", **settings).status_code

    assert [status(peer) for peer in ("127.0.0.1", "192.0.2.1", "192.0.2.2")] == [200, 200, 403]
    assert status("192.0.2.2", {"X-Forwarded-For": "127.0.0.1"}) == 403
    assert status("127.0.0.1", {"X-Forwarded-For": "198.51.100.7"}) == 403
    assert status("127.0.0.1", {"Origin": PAGE}, allow_origins=["*"]) == 403
    assert [status(peer, allow_nodes_from=["192.0.2.0/24"]) for peer in ("192.0.2.2", "198.51.100.7")] == [200, 403]
    keys = ["operator", "tenant"]
    offered = ({"Authorization": f"Bearer {key}"} for key in (*keys, "stranger"))
    assert [status("192.0.2.2", headers, api_keys=keys) for headers in offered] == [200, 403, 401]


def test_a_replica_has_a_key_though_its_proxy_has_none():
    [key], [other] = (replicas.replica_settings(ServerSettings()).api_keys for _ in range(2))
    assert key != other and len(key) >= 32
    assert replicas.replica_settings(ServerSettings(api_keys=["k"])).api_keys == ["k"]
    nodes = Nodes("random", 90)
    with mock_servers.serving(
        lambda request: request.reply(str(request.headers.get_all("Authorization")).encode())
    ) as it:
        replicas._Arrivals(None, nodes, [], key)._admit((it.url, MODEL))
        reply = asyncio.run(nodes.by_url[it.url].upstream.fetch("GET", b"/", bearer(["the client's"]), 60))
    assert reply.body.decode() == str([f"Bearer {key}"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_keys(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv(VARIABLE, "unused")
    (tmp_path / "keys").write_bytes("# Ours.\r\n sk-a#1 \r\n\r\nYg==\t# The tests'.".encode(encoding))
    assert find_keys(["flag"], tmp_path / "keys") == ["flag", "sk-a#1", "Yg=="]


@pytest.mark.parametrize(
    "text",
    ["", "# None.", "name sk-secret", "name,sk-secret", '["sk-secret"]', "KEY=sk-secret", "sk-secret\u200b", None],
)
def test_an_unclear_source_of_keys_is_refused_without_quoting_it(tmp_path, text):
    if text is not None:
        (tmp_path / "keys").write_text(text)
    with pytest.raises(tailrace.InvalidArgumentError, match="one key on each line") as refusal:
        find_keys(None, tmp_path / "keys")
    assert "sk-secret" not in str(refusal.value).replace(str(tmp_path), "")


def test_an_empty_key_leaves_nothing_open(monkeypatch):
    with pytest.raises(tailrace.InvalidArgumentError, match="not empty") as refusal:
        find_keys(["sk-secret", ""], None)
    assert "sk-secret" not in str(refusal.value)
    monkeypatch.setenv(VARIABLE, " ")
    with pytest.raises(tailrace.InvalidArgumentError, match=VARIABLE):
        find_keys(None, None)


def test_the_client_of_a_local_server_sends_nothing_to_an_http_proxy(server, monkeypatch):
    with mock_servers.serving(lambda request: request.reply(b"{}")) as relay:
        for name, value in (("http_proxy", relay.url), ("no_proxy", "other.test")):
            monkeypatch.setenv(name, value)
        assert (tailrace.APIClient(server.url, "k").available_models, relay.seen) == ([MODEL], [])


def test_keys_do_not_show_in_ps():
    with serving("proxy", "--api-keys", "sk-one", "proxy", "--api_keys=sk-two") as proxy:
        line = psutil.Process(proxy.process.pid).cmdline()
        assert line[-7:-2] == ["proxy", "--api-keys", "******", "*****", "--api_keys=******"]
        for key, status in (("sk-one", 200), ("sk-two", 200), ("******", 401)):
            assert proxy.http.get("/v1/models", headers={"x-api-key": key}).status_code == status


_TAGS = {"html", "meta", "title", "style", "h1", "h2", "h3", "p", "a", "code", "table", "tr", "th", "td"}


class _Page(html.parser.HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.tags, self.links, self.ids, self.text = set(), set(), set(), ""
        self.feed(response.text)
        assert self.tags <= _TAGS
        assert self.links - {"openapi.json"} <= {f"#{name}" for name in self.ids}
        style = hashlib.sha256(re.search("<style>(.*?)</style>", response.text)[1].encode()).digest()
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "script-src" not in policy
        assert f"'sha256-{base64.b64encode(style).decode()}'" in policy

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert set(attributes) <= {"lang", "charset", "name", "content", "href", "id"}
        self.tags.add(tag)
        self.links |= {attributes.get("href")} - {None}
        self.ids.add(attributes.get("id"))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("path", ["/", "/redoc"])
def test_the_reference_has_every_route_and_field_and_no_script(either, path):
    page, schema = _Page(either.http.get(path)), either.http.get("/openapi.json").json()
    fields = [name for body in schema["components"]["schemas"].values() for name in body.get("properties", ())]
    assert "temperature" in fields
    assert [name for name in (*schema["paths"], *fields) if name not in page.text] == []
    assert either.http.get("/docs/oauth2-redirect").status_code == 404


def test_a_node_s_text_stays_text_on_the_proxy_s_page():
    text = '"><script>alert(`1`)</script>'
    field = {"type": text, "default": text, "description": text, "minimum": text}
    fields = {text: field, "a": {"$ref": text.replace("/", "")}, "b": {"enum": [text]}}
    bodies = {text: {"properties": fields}, text.replace("/", ""): field}
    schema = {"info": {"title": text, "version": text}, "components": {"schemas": bodies}, "data": [{"id": "m"}]}
    schema["paths"] = {text: {text: {"tags": [text], "description": text}}}

    def answer(request):
        request.reply(json.dumps(schema).encode(), Content_Type="text/html")

    with mock_servers.serving(answer) as node, threaded_proxy(node.url) as proxy:
        assert text in _Page(proxy.http.get("/")).text
        assert proxy.http.get("/v1/models/m").headers["content-security-policy"].startswith("default-src 'none'")
