"""Chats without a model: a reply is a given text, or any walk through the tokens that the masks allow."""

import random
from typing import NamedTuple

import numpy as np
import tokenizers

from support import checkpoint_tokenizers as tiny
from support.text_folders import edit_json
from tailrace import GenerationConfig
from tailrace.text.chat_format import ChatFormat
from tailrace.text.grammar import Grammar
from tailrace.text.prompts import PromptEncoder
from tailrace.text.reply import ReplyText
from tailrace.text.reply_parser import ReplyParser
from tailrace.text.template_config import choose_template
from tailrace.text.token_masks import TokenMasks
from tailrace.text.tools import joined_calls
from tailrace.text.vocabulary import load_vocabulary

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>"]
MARKERS += ["</arg_value>", "<|python_tag|>", "<|assistant|>", "<|action_start|>", "<|plugin|>", "<|action_end|>"]
MARKERS += ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
MARKERS += ["<minimax:tool_call>", "</minimax:tool_call>", "<|tool_call|>", "<|/tool_call|>"]
MARKERS += [f"<|tool_{name}|>" for name in ("calls_section_begin", "calls_section_end", "call_begin", "call_end")]
MARKERS += ["<|tool_call_argument_begin|>"]
MARKERS += [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]
MARKERS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>", "<turn|>"]
MARKERS += [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return", "call")]


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list


def joined(deltas):
    """With the calls as objects."""
    calls = joined_calls(call for delta in deltas for call in delta.calls)
    return Reply("".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls)


def add_markers(folder, template, markers="special tokens"):
    model = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if markers != "text":
        (model.add_tokens if markers == "ordinary tokens" else model.add_special_tokens)(MARKERS)
    model.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template, bos_token="<|endoftext|>")
    return folder


def chat_with(folder, template=tiny.CHATML, markers="text"):
    tiny.write_byte_level(folder)
    return Chat(add_markers(folder, template, markers))


class Chat:
    def __init__(self, folder, family="llama"):
        self.folder = folder
        self.vocabulary = load_vocabulary(folder)
        self.template = choose_template(None, family, self.vocabulary)
        self.vocab_size = self.vocabulary.codec.size + 5
        self.end = self.vocabulary.eos_id
        self._compiled = {}

    def _planned(self, messages, parsers=(), response_format=None, variables=None, **request):
        config = GenerationConfig(response_format=response_format)
        plan = ChatFormat(self.template, self.vocabulary, *parsers).plan(config, variables or {}, **request)
        [ids] = PromptEncoder(self.vocabulary, self.template).encode([messages], True, plan.variables)
        if isinstance(ids, Exception):
            raise ids
        return ids, plan

    def plan(self, *options, messages="Hello", **request):
        ids, plan = self._planned(messages, *options, **request)
        return plan.after(ids)

    def prompt(self, messages, **request):
        return self._planned(messages, **request)[0]

    def text(self, ids):
        return self.vocabulary.to_bytes(ids, False).decode()

    def masks(self, grammar):
        if grammar.text not in self._compiled:
            self._compiled[grammar.text] = TokenMasks(grammar, self.vocabulary, self.vocab_size, [self.end])
        return self._compiled[grammar.text]

    def answer_masks(self, response_format):
        grammar = Grammar("response_format", self.vocabulary.control_ids)
        return self.masks(grammar.finish(grammar.answer(response_format)))

    def allowed(self, masks):
        assert len(masks.mask) == -(-self.vocab_size // 32) * 4
        return np.unpackbits(np.frombuffer(masks.mask, np.uint8), count=self.vocab_size, bitorder="little").nonzero()[0]

    def walk(self, masks, seed):
        masks, ids, choose = masks.fork(), [], random.Random(seed).choice
        while (token := int(choose(self.allowed(masks)))) != self.end:
            ids.append(token)
            if not masks.advance(token):
                break
        return ids

    def accepts(self, plan, text, spelled=False):
        """`spelled` writes special tokens out as text."""
        rows = self.vocabulary.encode([*text] if spelled else [text])
        grammar = getattr(plan.config, "grammar", None)
        masks = self.masks(grammar) if grammar else self.answer_masks(plan.config.response_format)
        return self.takes(masks, [token for row in rows for token in row])

    def takes(self, masks, ids):
        masks, goes_on = masks.fork(), True
        for token in ids:
            if not goes_on or not masks.mask[token // 8] >> token % 8 & 1:
                return False
            goes_on = masks.advance(token)
        return not goes_on or self.end in self.allowed(masks)

    def read(self, plan, ids):
        needs = {name: value for name, value in vars(plan.config).items() if name in ("kept_ids", "stand_ins")}
        text = ReplyText(self.vocabulary, **needs).add(ids, last=True)
        return joined((plan.new_parser or ReplyParser)().feed(text, "stop"))

    def reply(self, plan, text):
        """With each call as its name and arguments."""
        reply = self.read(plan, self.vocabulary.encode([text])[0])
        return reply._replace(calls=[(call.name, call.arguments) for call in reply.calls])
