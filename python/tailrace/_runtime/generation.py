"""One prompt's generation: from its config to the engine's request, and from the engine's updates to Responses."""

import array
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tailrace import _core
from tailrace._generation_config import EngineGenerationConfig, GenerationConfig, ParsedGenerationConfig, samples
from tailrace._log import logger, private
from tailrace._options import check
from tailrace._response import FinishReason, Response
from tailrace._runtime.dispatcher import Job
from tailrace._runtime.processors import Processors
from tailrace._runtime.repetition import RepetitionWatch, check_repetition
from tailrace._runtime.tensors import join_rows, tensor_maker
from tailrace.text.content import UnsupportedPromptError
from tailrace.text.grammar import Grammar, constrains
from tailrace.text.prompts import EncodedPrompt, PromptTooLongError
from tailrace.text.reply import ReplyText
from tailrace.text.vocabulary import Vocabulary
from tailrace.vision.tiling import TooManyRowsError

if TYPE_CHECKING:
    from tailrace.text.token_masks import TokenMasks

Compiled = dict[tuple[str, tuple[int, ...]], "TokenMasks"]  # By grammar and stop tokens.


class Recipe:
    """A GenerationConfig, checked and resolved against one model. Later changes to the config do not reach it."""

    def __init__(
        self, config: GenerationConfig, vocabulary: Vocabulary, eos_ids: Sequence[int], stop_words: Sequence[str]
    ) -> None:
        check(config)
        stop_ids, bad_ids = list(config.stop_token_ids or ()), list(config.bad_token_ids or ())
        if isinstance(config, EngineGenerationConfig):
            stop_ids += config.stop_words or ()
            bad_ids += config.bad_words or ()
        else:
            stop_words = [*stop_words, *(config.stop_words or ())]
            bad_ids += [token for word in config.bad_words or () for token in _tokens_to_ban(word, vocabulary)]
        controls = vocabulary.control_ids
        stop_ids += [*eos_ids, *(controls[word] for word in stop_words if word in controls)]

        self.stop_strings = [] if config.ignore_eos else [word for word in stop_words if word not in controls]
        repetition = int(config.repetition_ngram_size), int(config.repetition_ngram_threshold)
        check_repetition(*repetition)
        self.repetition = repetition if all(repetition) and not config.ignore_eos else None
        self.include_stop = bool(config.include_stop_str_in_output)
        self.skip_special = bool(config.skip_special_tokens)
        self.read_as(config)
        # The parser says which part of a reply each token's logprob belongs to.
        self.one_by_one = isinstance(config, ParsedGenerationConfig) and config.logprobs is not None
        self.masks: TokenMasks | None = None
        self.processors: Processors | None = None
        self.forced_opening: str | None = None  # What a grammar forces is all part of the reply, bar this.
        self.min_tokens = int(config.min_new_tokens or 0)
        self.gives_logprobs = config.logprobs is not None
        self.gives_ppl = bool(config.return_ppl)
        self.gives_routes = bool(config.return_routed_experts)
        self.logits, self.hidden_states = config.output_logits, config.output_last_hidden_state
        self.make_tensor = tensor_maker() if self.logits or self.hidden_states else None
        self._draws_seed = samples(config) and config.random_seed is None
        self._fields: dict[str, Any] = {
            "max_new_tokens": -1 if config.max_new_tokens is None else int(config.max_new_tokens),
            "min_new_tokens": self.min_tokens,
            "temperature": float(config.temperature) if samples(config) else 0.0,
            "top_k": int(config.top_k),
            "top_p": float(config.top_p) or 1.0,
            "min_p": float(config.min_p),
            "seed": int(config.random_seed or 0) % 2**64,
            # The engine's range, past which a penalty is absolute anyway.
            "repetition_penalty": min(max(float(config.repetition_penalty), 1e-6), 1e6),
            "presence_penalty": float(config.presence_penalty),
            "frequency_penalty": float(config.frequency_penalty),
            "logit_bias": {int(token): float(bias) for token, bias in (config.logit_bias or {}).items()},
            "stop_token_ids": [] if config.ignore_eos else sorted(set(map(int, stop_ids))),
            "bad_token_ids": sorted(set(map(int, bad_ids))),
            "allowed_token_ids": sorted(set(map(int, config.allowed_token_ids or ()))),
            "logprobs": -1 if config.logprobs is None else int(config.logprobs),
            "prompt_logprobs": self.gives_ppl,
            "routed_experts": self.gives_routes,
            "output_logits": self.logits or "none",
            "output_hidden_states": self.hidden_states or "none",
        }

    def read_as(self, config: GenerationConfig) -> None:
        """Takes what a parser needs of the text, if the config is for one."""
        parsed = config if isinstance(config, ParsedGenerationConfig) else ParsedGenerationConfig
        self._kept_ids, self._stand_ins, self.reasoning = parsed.kept_ids, parsed.stand_ins, parsed.reasoning

    def new_reply(self, vocabulary: Vocabulary) -> ReplyText:
        return ReplyText(
            vocabulary,
            skip_special=self.skip_special,
            stop_strings=self.stop_strings,
            include_stop=self.include_stop,
            min_tokens=self.min_tokens,
            kept_ids=self._kept_ids,
            stand_ins=self._stand_ins,
            reasoning=self.reasoning,
        )

    def choose_tokens(self, config: GenerationConfig, engine: _core.Engine, sampled_logprobs: bool) -> None:
        """Takes the options that have the host read each row of logits."""
        if config.logits_processors:
            self.processors = Processors(config.logits_processors, engine)
        self._fields |= {"sampled_logprobs": sampled_logprobs, "processes_logits": bool(self.processors)}

    def constrain(
        self, config: GenerationConfig, vocabulary: Vocabulary, engine: _core.Engine, opening: str, compiled: Compiled
    ) -> None:
        """Compiles the config's grammar, if it has one that is not in `compiled`. `opening` is as ReplyText has it."""
        grammar = config.grammar if isinstance(config, ParsedGenerationConfig) else None
        if grammar is None and constrains(config.response_format):
            grammar = Grammar("response_format", vocabulary.control_ids)
            grammar.finish(f"{grammar.plain(opening)} {grammar.answer(config.response_format)}")
        if grammar is not None:
            from tailrace.text.token_masks import TokenMasks

            end_ids = tuple(self._fields["stop_token_ids"])
            if (grammar.text, end_ids) not in compiled:
                compiled[grammar.text, end_ids] = TokenMasks(grammar, vocabulary, engine.info.vocab_size, end_ids)
            self.masks = compiled[grammar.text, end_ids]
            self.forced_opening = None if grammar.is_free else opening

    def request(self, stream: bool) -> _core.Request:
        request = _core.Request()
        for name, value in self._fields.items():
            setattr(request, name, value)
        request.stream = stream or bool(self.stop_strings or self.repetition)
        if self.masks:
            request.set_grammar(self.masks.compiled)
        if self._draws_seed:
            request.seed = int.from_bytes(os.urandom(8), "little")
        return request


def _tokens_to_ban(word: str, vocabulary: Vocabulary) -> list[int]:
    tokens = vocabulary.tokens_for_word(word)
    if not tokens:
        logger.warning(
            "the bad word %s cannot be banned, as no single token holds it; see bad_token_ids", private(repr(word))
        )
    return tokens


def mean_loss(logprobs: Sequence[float]) -> float:
    return -math.fsum(logprobs) / len(logprobs)


def error_code(error: _core.TailraceError) -> str:
    """For what encoding a prompt gave."""
    if isinstance(error, UnsupportedPromptError):
        return "unsupported_feature"
    if isinstance(error, (TooManyRowsError, PromptTooLongError)):
        return "context_length_exceeded"
    return "invalid_request" if isinstance(error, _core.InvalidArgumentError) else "preprocess_failed"


class Generation(Job[Response]):
    """With `stream`, gives a Response for each gain and then an empty one that says why it ended; else one in all."""

    def __init__(self, index: int, recipe: Recipe, vocabulary: Vocabulary, *, stream: bool) -> None:
        """`set_prompt` or `refuse` comes next."""
        super().__init__(index, recipe.request(stream))
        self.gives_prompt = False
        self._prompt_ids: list[int] | None = None
        self._prompt_length = 0
        self._recipe = recipe
        self._stream = stream
        self._vocabulary = vocabulary
        self._reply = recipe.new_reply(vocabulary)
        self._watch = recipe.repetition and RepetitionWatch(*recipe.repetition, recipe.min_tokens)
        self._loops = False
        self._prompt_logprobs: list[float] = []
        self._sequence = array.array("q")  # For logits processors, which get a copy for each token.
        self._cached_tokens = 0
        self._given = 0
        # What the caller has not yet been given.
        self._text: list[str] = []
        self._ids: list[int] = []
        self._logprobs: list[dict[int, float]] = []
        self._logits: list[Any] = []
        self._hidden_states: list[Any] = []
        self._routes: list[Any] = []

    @property
    def stop_string(self) -> str:
        """The one that ended the reply, if any did."""
        return self._reply.stopped

    @property
    def was_cut(self) -> bool:
        """Whether a reason of "stop" is ours, and not the model's."""
        return self._loops or bool(self._reply.stopped)

    def checked(self, prompt: list[int] | _core.TailraceError) -> list[int] | _core.TailraceError:
        """What encoding gave, or why this job cannot take it."""
        if self._recipe.gives_ppl and isinstance(prompt, list):
            if isinstance(prompt, EncodedPrompt) and prompt.pictures:
                return UnsupportedPromptError("return_ppl cannot score the rows of an image or a video; switch it off")
            if len(prompt) < 2:
                return _core.InvalidArgumentError("return_ppl scores the tokens after the first; give at least 2")
        return prompt

    def set_prompt(self, prompt: list[int]) -> None:
        self.request.prompt, self._prompt_length = prompt, len(prompt)
        self._prompt_ids = list(prompt) if self.gives_prompt else None
        self._sequence = array.array("q", prompt if self._recipe.processors else ())
        if isinstance(prompt, EncodedPrompt):
            forced = self._recipe.forced_opening
            self._reply.opening = prompt.reply_opening if forced is None else forced
            for first_token, picture in prompt.pictures:
                self.request.add_image(first_token, picture)

    def refuse(self, error: _core.TailraceError) -> Response:
        """The only item of a prompt that could not be encoded."""
        if isinstance(error, TooManyRowsError):
            self._prompt_length = error.rows
        elif isinstance(error, PromptTooLongError):
            self._prompt_length = error.tokens
        return self.fail(error_code(error), str(error))

    def abort(self) -> Response:
        """The only item of a prompt that never reached the engine."""
        return self._finish("abort")

    def advance(self, update: _core.Update) -> list[Response]:
        ids, reason = update.token_ids, update.finish_reason
        self._cached_tokens = max(self._cached_tokens, update.cached_tokens)
        if reason == "stop" and not self._recipe.include_stop:
            ids = ids[:-1]
        if self._watch and (count := self._watch.end_in(ids)):
            ids, reason, self._loops = ids[:count], "stop", True
        self._ids += ids
        if self._recipe.gives_ppl:
            self._prompt_logprobs += update.prompt_logprobs
        if self._recipe.gives_logprobs:
            best = update.top_logprobs or [{}] * len(ids)
            for token, logprob, others in zip(ids, update.logprobs, best, strict=False):
                self._logprobs.append(others | {token: logprob})
        if self._recipe.make_tensor:
            for parts, rows in ((self._logits, update.logits), (self._hidden_states, update.hidden_states)):
                if rows is not None:
                    parts.append(rows)
        if self._recipe.gives_routes and (routes := update.routed_experts) is not None:
            self._routes.append(routes)
        responses = []
        apart = self._stream and len(ids) > 1 and (self._recipe.one_by_one or self._may_end_a_marker(ids))
        groups = [[token] for token in ids] if apart else [ids]
        for group in groups:
            self._text.append(self._reply.add(group, last=reason is not None and group is groups[-1]))
            if self._stream and (self._text[-1] or self._reply.token_count > self._given):
                responses.append(self._take())
            if self._reply.stopped:
                break
        if self._reply.stopped or reason == "complete":
            reason = "stop"
        if reason == "error":
            responses.append(self.fail(update.error_code, update.error_message))
        elif reason is not None:
            responses.append(self._finish(reason))
        elif problem := self._process_logits(update):
            responses.append(self.fail("invalid_request", problem))
        return responses

    def _process_logits(self, update: _core.Update) -> str:
        if not self._recipe.processors:
            return ""
        self._sequence.extend(update.token_ids)
        rows = update.unprocessed_logits
        return "" if rows is None else self._recipe.processors.answer(update.request_id, self._sequence, rows[0])

    def fail(self, code: str, message: str) -> Response:
        logger.error("prompt %d failed: %s", self.index, private(message))
        self._logits, self._hidden_states, self._routes = [], [], []
        response = self._finish("error")
        response.error_code, response.error_message = code, message
        return response

    def _may_end_a_marker(self, ids: list[int]) -> bool:
        """Such tokens are given one by one, so that the count of reasoning tokens ignores how many came at once."""
        if not (reasoning := self._recipe.reasoning):
            return False
        spelled = self._vocabulary.to_bytes(ids, False)
        return any(marker[-1].encode() in spelled for marker in reasoning.markers)

    def _take(self) -> Response:
        count = self._reply.token_count - self._given
        self._given += count
        logprobs = self._logprobs[:count] if self._recipe.gives_logprobs else None
        response = Response("".join(self._text), self._given, self._prompt_length, None, self._ids[:count], logprobs)
        response.index, response.cached_tokens = self.index, self._cached_tokens
        del self._text[:], self._ids[:count], self._logprobs[:count]
        return response

    def _finish(self, reason: FinishReason) -> Response:
        self.finished = True
        response = self._take()
        response.finish_reason, response.prompt_token_ids = reason, self._prompt_ids
        if 0 < len(self._prompt_logprobs) == self._prompt_length - 1:
            response.ppl = mean_loss(self._prompt_logprobs)
        if self._stream and not response.token_ids:
            response.logprobs = None
        response.logits = self._rows(self._logits, self._recipe.logits)
        response.last_hidden_state = self._rows(self._hidden_states, self._recipe.hidden_states)
        if self._routes:  # As in LMDeploy, the last token has none.
            response.routed_experts = join_rows(self._routes)[: self._prompt_length + self._given - 1]
            self._routes = []
        return response

    def _rows(self, parts: list[Any], which: str | None) -> Any:
        """Less the rows of a stop token, and of whatever the engine made after a stop string."""
        if not parts or self._recipe.make_tensor is None:
            return None
        count = self._prompt_length + max(self._given - 1, 0) if which == "all" else self._given
        return self._recipe.make_tensor(join_rows(parts)[:count])
