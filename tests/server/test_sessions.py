"""An interactive session's next turn has its history or gets an error, and a new session may take any id."""

import contextlib
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tailrace
from support.servers import smallest_model, threaded, threaded_proxy
from tailrace import APIClient, cli
from tailrace._http import limits
from tailrace.proxy import sessions
from tailrace.proxy.sessions import Keepers

INTERACTIVE = "/v1/chat/interactive"
IDS = range(20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return smallest_model(tmp_path_factory.mktemp("model"), 2048)


@pytest.fixture
def pair(folder, tmp_path, monkeypatch):
    """Two servers. The first can be stopped."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with contextlib.ExitStack() as stack, threaded(folder) as second:
        first = stack.enter_context(threaded(folder))
        first.stop = stack.close
        yield first, second


def turn(server, session_id, **fields):
    """Whether it had a history, or the status of its refusal."""
    usual = {"prompt": f"Hello {session_id}", "interactive_mode": True, "request_output_len": 1}
    reply = server.post(INTERACTIVE, session_id=session_id, **usual | fields)
    return json.loads(reply.text.split("\n")[0])["history_tokens"] > 0 if reply.is_success else reply.status_code


def end(server, session_id):
    assert turn(server, session_id, interactive_mode=False, request_output_len=0) is False


@pytest.mark.parametrize("stream", [False, True])
def test_an_expired_session_is_an_error_until_it_is_ended(folder, monkeypatch, stream):
    with threaded(folder) as server:
        assert [turn(server, number, stream=stream) for number in (1, 1, 2)] == [False, True, False]
        with monkeypatch.context() as patch:
            patch.setattr(limits, "SESSION_IDLE_SECONDS", 0)
            assert turn(server, 1, stream=stream) == 410
        assert (turn(server, 1), turn(server, 2, interactive_mode=False), turn(server, 3)) == (410, 410, False)
        end(server, 1)
        assert [turn(server, number, stream=stream) for number in (1, 1, 2)] == [False, True, False]


def test_our_client_learns_that_its_server_has_restarted(folder):
    with threaded(folder) as server:
        client = APIClient(server.url)
        list(client.chat("Hello", 1, request_output_len=1))
    with threaded(folder, server_port=server.port):
        with pytest.raises(tailrace.TailraceError, match="history is gone"):
            list(client.chat("And then?", 1, request_output_len=1))
        client.end_session(1)
        assert len(list(client.chat("Hello", 1, request_output_len=1))) == 1


@pytest.mark.parametrize("remembers", [False, True])
def test_a_proxy_s_restart_loses_no_history(pair, remembers):
    urls = [server.url for server in pair]
    with threaded_proxy(*urls, remembers=remembers) as proxy:
        assert {turn(proxy, number, stream=number % 2) for number in IDS} == {False}
        end(proxy, 0)
    with threaded_proxy(*urls, remembers=remembers, has_forgotten=not remembers) as proxy:
        assert [turn(proxy, str(number)) for number in IDS] == [False] + [True] * 19
        with threaded_proxy(proxy.url) as outer:
            assert [turn(outer, number) for number in (1, 99, 99)] == [True, False, True]


@pytest.mark.parametrize("fate", ["stops", "restarts", "leaves", "stops while the proxy restarts"])
def test_the_sessions_of_a_lost_node_are_errors_and_no_others(pair, folder, fate):
    first, second = pair
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(threaded_proxy(first.url, remembers=True))
        assert [turn(proxy, 1), turn(proxy, 2)] == [False, False]
        proxy.answer("/nodes/add", url=second.url)
        proxy.answer("/nodes/remove", url=first.url) if fate == "leaves" else first.stop()
        if fate == "restarts":
            stack.enter_context(threaded(folder, server_port=first.port))
        elif "proxy" in fate:
            stack.close()
            proxy = stack.enter_context(threaded_proxy(remembers=True))
        status = 503 if "stops" in fate else 410
        assert [turn(proxy, number, stream=number == 2) for number in (1, 1, 2)] == [status] * 3
        assert [turn(proxy, number) for number in (3, 3)] == [False, True]
        end(proxy, 1)
        if fate == "leaves":  # It returns, never having heard that the first session ended.
            proxy.answer("/nodes/add", url=first.url)
            proxy.answer("/nodes/remove", url=second.url)
            assert turn(proxy, 2) is True
        assert [turn(proxy, 1), turn(proxy, 1)] == [False, True]


def test_a_proxy_with_no_record_does_not_guess_while_a_node_is_silent(pair):
    first, second = pair
    assert turn(first, 1) is False
    with threaded_proxy(first.url, second.url, has_forgotten=True) as proxy:
        first.stop()
        assert turn(proxy, 1) == 503


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([None, "", "http://a.test", "http://b.test"]))))
def test_the_file_of_sessions_holds_what_the_proxy_knew(tmp_path_factory, changes):
    path, keepers, again = tmp_path_factory.mktemp("sessions") / "file", Keepers(), Keepers()
    keepers.keep_in(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sessions, "_SPARE_LINES", 1)
        for change in changes:
            keepers.note(*change)
    assert not path.exists() or (len(path.read_text().splitlines()) <= 7 and path.stat().st_mode & 0o77 == 0)
    with path.open("a") as file:
        file.write('["a", "http://cut')
    again.keep_in(path)
    assert [again.url(name) for name in "abc"] == [dict(changes).get(name) for name in "abc"]


def test_the_console_erases_no_other_conversation(folder, monkeypatch):
    def console(*flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        assert cli._main("tailrace", ["serve", "api_client", server.url, *flags]) == 0

    def history():
        fields = {"prompt": "Hi", "interactive_mode": True, "request_output_len": 1}
        return server.answer(INTERACTIVE, session_id=1, **fields)["history_tokens"]

    monkeypatch.setattr(limits, "SESSIONS", 2)
    with threaded(folder) as server:
        sizes = [history(), history()]
        for flags in ([], [], ["--session-id", "1"]):
            console(*flags)
            sizes.append(history())
    assert 0 == sizes[0] < sizes[1] < sizes[2] < sizes[3] < sizes[4]
