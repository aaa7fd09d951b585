"""A server whose model says what a test tells it to. The engine really reads each prompt, so the prefix cache works."""

import contextlib
import dataclasses
import json
import threading
from unittest import mock

from support.checkpoints import Recipe, write_checkpoint
from support.servers import PATIENCE_SECONDS, threaded
from support.text_folders import edit_json
from tailrace.server import replies

TINY = Recipe(positions=16384, layers=1, hidden_size=64, intermediate_size=64, heads=1, kv_heads=1)
# It shows all that it is given, and the variables that it reads come last so that they leave the prefix alone.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall these in <tool_call>: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if documents %}[{{ documents | tojson }}]{% endif %}"
    "{% if reasoning_effort is defined %}[effort {{ reasoning_effort }}]{% endif %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


class _Changed:
    def __init__(self, update, **fields):
        self._update = update
        vars(self).update(fields)

    def __getattr__(self, name):
        return getattr(self._update, name)


class Script:
    """`text` is the next replies', or None for the model's own. They wait at PAUSE until `resume` is set."""

    PAUSE = "\0"

    def __init__(self, pipe):
        self.text = "Done."
        self.prompts = []
        self.reads = True  # If not, the engine is spared the prompt.
        self.together = 1  # Tokens in an update.
        self.resume = threading.Event()
        self._tokenizer, self._runner = pipe.tokenizer, pipe._runner
        self._generations, self._submit = self._runner.generations, self._runner.dispatcher.submit
        self._runner.generations, self._runner.dispatcher.submit = self._unconstrained, self._scripted

    @property
    def prompt(self):
        return self.prompts[-1]

    def _unconstrained(self, prompts, configs, **keywords):
        self.prompts.append(self._tokenizer.decode(list(prompts[0]), skip_special_tokens=False))
        jobs = self._generations(prompts, configs, **keywords)  # Any grammar must still compile.
        if self.text is None:
            return jobs
        lifted = {name: None for name in ("response_format", "grammar") if hasattr(configs[0], name)}
        return self._generations(prompts, [dataclasses.replace(configs[0], **lifted)] * len(configs), **keywords)

    def _scripted(self, jobs, sink):
        for job in jobs if self.text is not None else ():
            if limit := job.request.max_new_tokens:
                text = self.text(self.prompt) if callable(self.text) else self.text
                job.request.max_new_tokens = 1
                job.request.prompt = job.request.prompt[: None if self.reads else 1]
                job.advance = self._reciting(job, sink, text, limit if limit > 0 else None)
        self._submit(jobs, sink)

    def _reciting(self, job, sink, text, limit):
        advance = job.advance
        before, _, after = ([*self._runner.vocabulary.encode([part])[0]] for part in text.partition(self.PAUSE))
        tokens = [*before, *after, self._tokenizer.eos_token_id]

        def recite(update):
            if update.finish_reason not in ("stop", "length"):
                return advance(update) if update.finish_reason else []
            gained = []
            for count, token in enumerate(tokens[:limit], 1):
                if after and count == len(before) + 1:
                    assert self.resume.wait(PATIENCE_SECONDS)
                reason = "stop" if count == len(tokens) else "length" if count == limit else None
                gained.append(token)
                if len(gained) < self.together and not reason:
                    continue
                news = {"logprobs": [-0.5] * len(gained), "top_logprobs": [{each: -0.5, 0: -2.0} for each in gained]}
                items, gained = advance(_Changed(update, finish_reason=reason, token_ids=gained, **news)), []
                if items and job.finished:
                    return items
                sink(items)
            return []

        return recite


def write_model(folder, recipe=TINY):
    edit_json(write_checkpoint(folder, recipe) / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@contextlib.contextmanager
def scripted(folder, engine=None, **settings):
    """The server has a `script`. Its streams give each token on its own, as those of a real model do."""
    with threaded(folder, engine, **settings) as server, mock.patch.object(replies, "_MOST_AT_ONCE", 1, create=True):
        server.script = Script(server.pipe)
        yield server


def strict(client):
    """The same client, which now checks every reply and event against its types."""
    client._strict_response_validation = True
    return client
