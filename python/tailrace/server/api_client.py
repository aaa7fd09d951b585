"""LMDeploy's small client."""

import functools
import json
import re
from collections.abc import Callable, Generator
from typing import Any

from tailrace._core import TailraceError

# "continued" on a session's later turns, and "new" on a first turn that must not find an older history.
SESSION_HEADER = "tailrace-session"
_CONNECT_SECONDS = 30
_OWN_MACHINE = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1?")
_Replies = Generator[dict[str, Any], None, None]


@functools.cache
def _certificates() -> Any:
    """httpx would load them for every request, which takes longer than a short reply."""
    import httpx

    return httpx.create_ssl_context()


def _replies(url: str, headers: dict[str, str] | None, fields: dict[str, Any] | None = None) -> _Replies:
    """Each line of the answer, with or without `data:` before it. Without `fields`, the request is a GET."""
    import httpx

    method, content = ("GET", None) if fields is None else ("POST", json.dumps(fields))
    timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
    try:
        # HTTP_PROXY would send this machine's own keys and prompts to another.
        is_far = not _OWN_MACHINE.fullmatch(httpx.URL(url).host)
        with httpx.stream(
            method, url, headers=headers, content=content, timeout=timeout, verify=_certificates(), trust_env=is_far
        ) as response:
            unfinished = b""
            # httpx's own lines also end at U+2028, which JSON may hold.
            for data in response.iter_bytes():
                *lines, unfinished = (unfinished + data).split(b"\n")
                yield from _objects(lines)
            yield from _objects([unfinished])
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TailraceError(f"no answer came from {url}: {error}; check the address and the server") from error
    except ValueError as error:
        raise TailraceError(f"{url} did not answer in JSON: {error}; check the address") from error


def _objects(lines: list[bytes]) -> list[Any]:
    texts = (line.removeprefix(b"data:").strip() for line in lines if not line.startswith(b":"))
    return [json.loads(text) for text in texts if text not in (b"", b"[DONE]")]


def _checked(reply: dict[str, Any]) -> dict[str, Any]:
    if reply.get("object") == "error" or "error" in reply:
        raise TailraceError(f"the server refused: {reply.get('message') or reply.get('error')}")
    return reply


def get_model_list(api_url: str, headers: dict[str, str] | None = None) -> list[str] | None:
    """The names at a /v1/models address, or None if the server refuses."""
    listed = next(iter(list(_replies(api_url, headers))), {}).get("data")
    return None if listed is None else [model["id"] for model in listed]


def get_text(url: str, headers: dict[str, str]) -> str | None:
    """None if the server refuses, or does not answer."""
    import httpx

    try:
        is_far = not _OWN_MACHINE.fullmatch(httpx.URL(url).host)
        response = httpx.get(url, headers=headers, timeout=_CONNECT_SECONDS, verify=_certificates(), trust_env=is_far)
    except httpx.HTTPError:
        return None
    return response.text if response.is_success else None


class APIClient:
    """The `_v1` methods take the route's fields and yield its JSON objects: one, or with `stream=True` many.

    A refusal is yielded too, with `object` set to "error".
    """

    def __init__(self, api_server_url: str = "http://127.0.0.1:23333", api_key: str | None = None) -> None:
        self.api_server_url = api_server_url.rstrip("/")
        self.api_key = api_key
        self.headers = {"Content-Type": "application/json"}
        if api_key is not None:
            self.headers["Authorization"] = f"Bearer {api_key}"
        self._stop_server: Callable[[], None] = lambda: None
        self._sessions: set[str] = set()  # Those in which this client has had a reply.

    @property
    def available_models(self) -> list[str] | None:
        return get_model_list(f"{self.api_server_url}/v1/models", self.headers)

    def encode(
        self, input: str | list[str], do_preprocess: bool = False, add_bos: bool = True, **fields: Any
    ) -> tuple[Any, Any]:
        """The token ids and their count; for a list of texts, a list of each."""
        [reply] = self._post("/v1/encode", input=input, do_preprocess=do_preprocess, add_bos=add_bos, **fields)
        return _checked(reply)["input_ids"], reply["length"]

    def chat_completions_v1(
        self,
        model: str,
        messages: str | list[dict[str, Any]],
        temperature: float | None = 0.7,
        top_p: float | None = 1.0,
        **fields: Any,
    ) -> _Replies:
        fields = {"temperature": temperature, "top_p": top_p, "top_k": 40} | fields
        return self._post("/v1/chat/completions", model=model, messages=messages, **fields)

    def completions_v1(self, model: str, prompt: str | list[Any], **fields: Any) -> _Replies:
        fields = {"temperature": 0.7, "top_p": 1.0, "top_k": 40, "max_tokens": 16} | fields
        return self._post("/v1/completions", model=model, prompt=prompt, **fields)

    def chat_interactive_v1(
        self, prompt: str | list[dict[str, Any]], image_url: str | list[str] | None = None, **fields: Any
    ) -> _Replies:
        session, goes_on = str(fields.get("session_id")), bool(fields.get("interactive_mode"))
        headers = self.headers | ({SESSION_HEADER: "continued"} if session in self._sessions else {})
        fields |= {"prompt": prompt, "image_url": image_url}
        is_turn = not fields.get("cancel") and fields.get("request_output_len") != 0
        for reply in _replies(f"{self.api_server_url}/v1/chat/interactive", headers, fields):
            if goes_on and is_turn and "text" in reply and "error" not in reply:
                self._sessions.add(session)
            elif not goes_on and not fields.get("cancel") and ("error" not in reply or reply.get("code") == 410):
                self._sessions.discard(session)
            yield reply

    def chat(
        self,
        prompt: str,
        session_id: int,
        image_url: str | list[str] | None = None,
        request_output_len: int = 512,
        stream: bool = False,
        **fields: Any,
    ) -> Generator[tuple[str, int, str | None], None, None]:
        """One more turn of a session that the server keeps. Yields text, the tokens so far, and why it ended."""
        fields |= {"session_id": session_id, "request_output_len": request_output_len, "stream": stream}
        for reply in map(_checked, self.chat_interactive_v1(prompt, image_url, interactive_mode=True, **fields)):
            yield reply["text"], reply["tokens"], reply["finish_reason"]

    def end_session(self, session_id: int) -> None:
        for reply in self.chat_interactive_v1("", session_id=session_id, request_output_len=0):
            _checked(reply)

    def close(self) -> None:
        """Stops the server, if this client came from `serve`."""
        self._stop_server()

    def __enter__(self) -> "APIClient":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _post(self, path: str, /, **fields: Any) -> _Replies:
        return _replies(self.api_server_url + path, self.headers, fields)
