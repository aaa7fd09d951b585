"""Downloads, and where a stranger's images may come from. Every name here leads to a server of the test's own."""

import gzip
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from support.images import data_url
from support.mock_servers import serving
from tailrace.vision import download, sources
from tailrace.vision.sources import ImageError, ImagePolicy, read

STRANGER, TRUSTED = ImagePolicy(), ImagePolicy(trusted=True)
BODY = b"an image's bytes"
# The tests let the first of these pass for public.
OUTSIDE, INSIDE = "127.0.0.2", "127.0.0.1"


def answer(request):
    """/to/URL redirects."""
    if request.path.startswith("/to/"):
        request.reply(status=302, Location=request.path.removeprefix("/to/"))
    else:
        request.reply(BODY)


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Stands in for the resolver. Each lookup takes a name's next answer, and the last one stays."""
    answers = {"public.test": [[OUTSIDE]], "private.test": [[INSIDE]], "mixed.test": [[OUTSIDE, INSIDE]]}
    answers["fickle.test"] = [[OUTSIDE], [INSIDE]]

    def getaddrinfo(host, port, *_, **__):
        if host not in answers and not host.startswith("127.0.0."):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        turns = answers.get(host, [[host]])
        addresses = turns.pop(0) if len(turns) > 1 else turns[0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port or 0)) for address in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setenv("no_proxy", "*")
    return answers


@pytest.fixture
def hosts(monkeypatch):
    """Two servers with one port."""
    is_public = download.is_public
    monkeypatch.setattr(download, "is_public", lambda address: address in (OUTSIDE, "127.0.0.3") or is_public(address))
    with serving(answer, INSIDE) as inside, serving(answer, OUTSIDE, inside.server_port) as outside:
        yield outside, inside, inside.server_port


def test_which_addresses_are_public():
    """Nothing is dialled here."""
    for address in ("1.2.3.4", "2600::1", "::ffff:1.2.3.4", "64:ff9b::102:304"):
        assert download.is_public(address), address
    private = ["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.9", "192.168.1.1", "169.254.7.7", "100.64.0.9"]
    private += ["224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1%lo", "fd00::1", "fec0::1", "ff0e::1"]
    private += ["::ffff:10.1.2.3", "::10.1.2.3", "64:ff9b::a01:203", "2002:a01:203::", "2001::1"]
    for address in private:
        assert not download.is_public(address), address


def test_a_stranger_reaches_a_public_host_through_redirects(hosts):
    outside, _, port = hosts
    assert read(f"http://public.test:{port}/to//a.png", STRANGER) == BODY
    assert outside.seen == [(f"public.test:{port}", path) for path in ("/to//a.png", "/a.png")]
    assert read(data_url(BODY), STRANGER) == BODY


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1:{port}/",
        "http://private.test:{port}/",
        "http://mixed.test:{port}/",
        "http://public.test@private.test:{port}/",
        "http://public.test:{port}/to/http://private.test:{port}/",
        "http://public.test:{port}/to///127.0.0.1:{port}/",
    ],
)
def test_a_stranger_does_not_reach_a_private_host(hosts, url):
    _, inside, port = hosts
    with pytest.raises(ImageError, match="is not public"):
        read(url.format(port=port), STRANGER)
    assert inside.seen == []
    assert read(url.format(port=port), TRUSTED) == BODY


def test_the_checked_address_is_the_one_dialled(hosts, names, monkeypatch):
    outside, inside, port = hosts
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", inside.url)
    assert read(f"http://fickle.test:{port}/", STRANGER) == BODY
    assert (len(outside.seen), inside.seen) == (1, [])
    names["public.test"] = [["127.0.0.3", OUTSIDE]]  # Nothing listens at the first.
    assert read(f"http://public.test:{port}/", STRANGER) == BODY


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is needed to make a certificate")
def test_the_certificate_must_be_the_names(hosts, names, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=public.test"
    extras = ["-addext", "subjectAltName=DNS:public.test", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *extras], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setattr(download, "_tls", lambda: ssl.create_default_context(cafile=certificate))
    names["other.test"] = [[OUTSIDE]]
    with serving(answer, OUTSIDE, tls=tls) as server:
        assert read(f"https://public.test:{server.server_port}/", STRANGER) == BODY
        with pytest.raises(ImageError, match="certificate"):
            read(f"https://other.test:{server.server_port}/", STRANGER)


@pytest.mark.parametrize("trusted", [False, True])
def test_allowed_domains_are_the_only_ones(hosts, trusted):
    outside, _, port = hosts
    policy = ImagePolicy(trusted, domains=["Private.test"])
    assert read(f"http://private.TEST:{port}/", policy) == BODY
    for url in (f"http://public.test:{port}/", f"http://private.test:{port}/to/http://public.test:{port}/"):
        with pytest.raises(ImageError, match="not among the allowed"):
            read(url, policy)
    assert outside.seen == []


def test_a_stranger_reads_only_allowed_folders(tmp_path):
    allowed, other = tmp_path / "images", tmp_path / "images-of-others"
    for folder in (allowed, other):
        folder.mkdir()
        (folder / "a.png").write_bytes(BODY)
    (allowed / "link.png").symlink_to(other / "a.png")
    policy = ImagePolicy(folders=[allowed])
    assert read(str(allowed / "a.png"), policy) == read((allowed / "a.png").as_uri(), policy) == BODY
    paths = [other / "a.png", other / "absent.png", allowed / "link.png", allowed / ".." / other.name / "a.png"]
    for path, rules in [*((path, policy) for path in paths), (allowed / "a.png", STRANGER)]:
        for source in (str(path), path.as_uri()):
            with pytest.raises(ImageError, match="not in a folder that this server may read"):
                read(source, rules)


def drip(opening):
    def send(request):
        request.wfile.write(opening)
        while not threading.Event().wait(0.02):
            request.wfile.write(b"x")

    return send


FAILURES = {
    "missing": (lambda request: request.reply(status=404), "answered 404 Not Found"),
    "cut off": (lambda request: request.reply(BODY, Content_Length=99), "download failed"),
    "hung up": (lambda request: None, "download failed"),
    "said to be large": (lambda request: request.reply(Content_Length=5000), "past the limit of 1,000 bytes"),
    "large unsaid": (lambda request: request.reply(bytes(5000), Content_Length=None), "past the limit"),
    "swelling": (lambda request: request.reply(gzip.compress(bytes(5000)), Content_Encoding="gzip"), "past the limit"),
    "nested": (lambda request: request.reply(BODY, Content_Encoding="gzip, gzip"), "not asked for"),
    "endless redirects": (lambda request: request.reply(status=301, Location="again"), "more than 5 times"),
    "to a file": (lambda request: request.reply(status=302, Location="file:///absent.png"), "not lead to an http"),
    "silent": (lambda request: request.rfile.read(), "timed out"),
    "dripping headers": (drip(b"HTTP/1.0 200 OK\r\nName: "), "timed out"),
    "dripping body": (drip(b"HTTP/1.0 200 OK\r\n\r\n"), "timed out"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failed_download_is_told_with_its_cause(name, monkeypatch):
    behaviour, cause = FAILURES[name]
    monkeypatch.setattr(sources, "MOST_BYTES", 1000)
    if cause == "timed out":
        monkeypatch.setenv("LMDEPLOY_IMAGE_FETCH_TIMEOUT", "0.1")
    with serving(behaviour) as server, pytest.raises(ImageError, match=cause):
        read(server.url, TRUSTED)


@pytest.mark.parametrize("policy", [STRANGER, TRUSTED])
@pytest.mark.parametrize("url", ["http://absent.test/", "http://", "http://[", "http://a.test:b/", "http://\ud800/"])
def test_a_url_that_leads_nowhere(url, policy):
    with pytest.raises(ImageError):
        read(url, policy)


def test_messages_leave_secrets_out():
    assert sources.describe("https://me:secret@a.test/b.png?signature=secret") == "https://a.test/b.png"
