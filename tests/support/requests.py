"""Drives the extension's engine directly, with token ids."""

from tailrace import _core


def make_request(prompt, **fields):
    request = _core.Request()
    for name, value in {"prompt": prompt, **fields}.items():
        setattr(request, name, value)
    return request


def last_updates(engine, ids):
    """Waits for the requests to end. Those that do not stream have no other update."""
    ended = {}
    while len(ended) < len(ids):
        updates = engine.poll(120)
        assert updates, "the engine has stalled"
        ended |= {update.request_id: update for update in updates if update.finish_reason}
    return [ended[request_id] for request_id in ids]


def run(engine, *requests):
    return last_updates(engine, engine.submit(requests))
