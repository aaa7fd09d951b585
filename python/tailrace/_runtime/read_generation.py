"""Reads the pipeline's replies as the server does, in the formats that make no sense as plain text."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from tailrace import _core
from tailrace._generation_config import GenerationConfig
from tailrace._response import FinishReason, Response
from tailrace._runtime.generation import Compiled, Generation, Recipe
from tailrace.text.chat_format import ChatFormat
from tailrace.text.reply_parser import Delta, ReplyParser
from tailrace.text.tools import ToolCall, joined_calls
from tailrace.text.vocabulary import Vocabulary

# How a prompt's reply is to be made and read, which depends on where the prompt leaves the model.
Plan = Callable[[list[int]], tuple[Recipe, ReplyParser | None]]


class Planner:
    """For the prompts of one call."""

    def __init__(
        self, chat: ChatFormat, variables: dict[str, Any], vocabulary: Vocabulary, engine: _core.Engine
    ) -> None:
        self._chat, self._variables, self._vocabulary, self._engine = chat, variables, vocabulary, engine
        self._compiled: Compiled = {}
        self._plans: dict[Recipe, Plan] = {}

    def plan(self, config: GenerationConfig, recipe: Recipe) -> Plan:
        if recipe in self._plans:
            return self._plans[recipe]
        wanted = GenerationConfig(response_format=copy.deepcopy(config.response_format))
        after = self._chat.plan(wanted, self._variables, tools=self._variables.get("tools")).after

        def plan(prompt: list[int]) -> tuple[Recipe, ReplyParser | None]:
            parsed, new_parser = after(prompt)
            own = copy.copy(recipe)
            own.constrain(parsed, self._vocabulary, self._engine, "", self._compiled)
            if not (new_parser and recipe.skip_special):
                return own, None
            own.read_as(parsed)
            return own, new_parser()

        return self._plans.setdefault(recipe, plan)


class ReadGeneration(Generation):
    """Its text is the answer alone. Calls come whole, on the last item."""

    def __init__(self, index: int, recipe: Recipe, vocabulary: Vocabulary, plan: Plan, *, stream: bool) -> None:
        super().__init__(index, recipe, vocabulary, stream=stream)
        self._plan = plan
        self._parser: ReplyParser | None = None
        self._calls: list[ToolCall] = []

    def set_prompt(self, prompt: list[int]) -> None:
        self._recipe, self._parser = self._plan(prompt)
        self._reply = self._recipe.new_reply(self._vocabulary)
        if self._recipe.masks:
            self.request.set_grammar(self._recipe.masks.compiled)
        super().set_prompt(prompt)

    def advance(self, update: _core.Update) -> list[Response]:
        responses = super().advance(update)
        if self._stream and self.finished and ((last := responses[-1]).text or last.reasoning_content):
            # What the parser held to the end. A stream's last item is empty.
            held = Response(last.text, last.generate_token_len, last.input_token_len, index=last.index)
            held.reasoning_content, held.cached_tokens = last.reasoning_content, last.cached_tokens
            responses[-1:] = held, dataclasses.replace(last, text="", reasoning_content=None)
        return responses

    def _take(self) -> Response:
        response = super()._take()
        if self._parser:
            text, response.text = response.text, ""
            self._add(response, self._parser.feed(text))
        return response

    def _finish(self, reason: FinishReason) -> Response:
        response = super()._finish(reason)
        if self._parser:
            self._add(response, self._parser.feed("", "length" if self.was_cut else reason))
            calls = joined_calls(self._calls)
            response.tool_calls = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ] or None
        return response

    def _add(self, response: Response, deltas: list[Delta]) -> None:
        for delta in deltas:
            response.text += delta.content
            response.reasoning_content = (response.reasoning_content or "") + delta.reasoning or None
            self._calls += delta.calls
