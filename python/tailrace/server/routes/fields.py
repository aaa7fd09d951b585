"""The request fields that several protocols share, under our names and under vLLM's and SGLang's."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, Json

from tailrace._core import InvalidArgumentError
from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.routing import Items
from tailrace._http.wire import Sliced, sliced, to_json
from tailrace._options import INT32_MAX
from tailrace.server.generate_params import GenerateParams, TokenIds
from tailrace.server.replies import Piece
from tailrace.server.routes.known_fields import Fields, Names, spelled
from tailrace.server.routes.logprobs import pairs
from tailrace.server.routes.parts import ONLY_TEXT_AND_IMAGES
from tailrace.text.media_options import MediaOptions
from tailrace.text.prompts import Prompt

TokenId = Annotated[int, Field(ge=0, le=INT32_MAX)]
StrictTokenId = Annotated[int, Field(ge=0, le=INT32_MAX, strict=True)]  # Else `true` would be the id 1.
TokenCount = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(max_length=limits.STOP_STRING_CHARACTERS)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)]
Tools = Items[dict[str, Any]]
ImageData = str | dict[str, Any] | Items[str | dict[str, Any]]
TopK = Annotated[int, Field(ge=-1, le=INT32_MAX), AfterValidator(lambda count: max(count, 0))]
_Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=limits.LISTED_TOKENS)]
_Schema = dict[str, Any] | Json[dict[str, Any]]
# vLLM's is a string, and only a hint for routing.
_SessionId = Annotated[
    int, BeforeValidator(lambda given: -1 if isinstance(given, str) and not given.lstrip("-").isdecimal() else given)
]


def schema_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


class _Constraints(Fields):
    """vLLM's and SGLang's ways to give a `response_format`."""

    REFUSED = {
        "structural_tag": "has no structural tags",
        **dict.fromkeys(("whitespace_pattern", "guided_whitespace_pattern"), "writes JSON on one line"),
    }

    def formats(self) -> list[dict[str, Any]]:
        given = {kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")}
        kinds = {"regex": "regex_schema", "choice": "choice", "grammar": "grammar"}
        return [
            schema_format(value) if kind == "json" else {"type": kinds[kind], kinds[kind]: value}
            for kind, value in given.items()
            if value is not None
        ]


class StructuredOutputs(_Constraints):
    HARMLESS = ("disable_any_whitespace", "disable_fallback")
    REFUSED = {"disable_additional_properties": "takes a schema as it is written"}

    guided_json: _Schema | None = Field(None, validation_alias="json")
    guided_regex: str | None = Field(None, validation_alias="regex")
    guided_choice: Items[str] | None = Field(None, validation_alias="choice")
    guided_grammar: str | None = Field(None, validation_alias="grammar")
    json_object: bool = False

    def formats(self) -> list[dict[str, Any]]:
        return super().formats() + [{"type": "json_object"}] * self.json_object


class _ConfigFields(Fields):
    """Each is the GenerationConfig field of the same name."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: TopK | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: _Biases | None = None
    min_new_tokens: int | None = Field(
        None, ge=0, le=INT32_MAX, validation_alias=spelled("min_new_tokens", "min_tokens")
    )
    ignore_eos: bool | None = None
    stop_token_ids: list[TokenId] | None = Field(None, max_length=limits.LISTED_TOKENS)
    allowed_token_ids: Items[TokenId] | None = Field(None, min_length=1)
    bad_words: list[Annotated[StopString, Field(min_length=1)]] | None = Field(None, max_length=limits.BAD_WORDS)
    include_stop_str_in_output: bool | None = Field(
        None, validation_alias=spelled("include_stop_str_in_output", "no_stop_trim")
    )
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    repetition_ngram_size: int | None = None
    repetition_ngram_threshold: int | None = None


class Prompted(Fields):
    """What every route takes that turns a prompt into tokens."""

    HARMLESS: ClassVar[Names] = ("user", "request_id", "rid", "priority")
    REFUSED = {
        "chat_template": "uses the template that it was started with",
        **dict.fromkeys(("prompt_embeds", "input_embeds"), "takes no embeddings over HTTP"),
        **dict.fromkeys(("audio_data", "video_data"), ONLY_TEXT_AND_IMAGES),
    }

    model: str | None = None
    adapter_name: str | None = Field(None, validation_alias=spelled("adapter_name", "lora_path"))
    cache_salt: str = Field("", max_length=limits.SALT_CHARACTERS)
    extra_key: str = Field("", max_length=limits.SALT_CHARACTERS)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left"] = "left"
    add_special_tokens: bool | None = None
    media_io_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def params_of(
        self, field: str, prompts: Sequence[Prompt | TokenIds], config: dict[str, Any], **more: Any
    ) -> GenerateParams:
        if self.truncate_prompt_tokens == 0:
            raise HttpError("truncate_prompt_tokens is 0, which leaves no prompt; raise it", "truncate_prompt_tokens")
        shared: dict[str, Any] = {
            "keep_last": self.truncate_prompt_tokens,
            "add_special_tokens": self.add_special_tokens,
            "salts": (self.cache_salt, self.extra_key),
        }
        return GenerateParams(field, self._with_media_options(prompts), config, **shared | more)

    def _with_media_options(self, prompts: Sequence[Prompt | TokenIds]) -> Sequence[Prompt | TokenIds]:
        if not (self.media_io_kwargs or self.mm_processor_kwargs):
            return prompts
        try:
            options = MediaOptions(self.media_io_kwargs, self.mm_processor_kwargs)
        except InvalidArgumentError as error:
            field = "media_io_kwargs" if str(error).startswith("media_io_kwargs") else "mm_processor_kwargs"
            raise HttpError(str(error), field) from None
        return [
            TokenIds(prompt.ids, list(map(options.applied_to_part, prompt.images)))
            if isinstance(prompt, TokenIds)
            else options.applied_to(prompt)
            for prompt in prompts
        ]


class Sampling(Prompted, _ConfigFields, _Constraints):
    # The penalty is for beams alone.
    HARMLESS: ClassVar[Names] = ("guided_decoding_backend", "length_penalty", "stream_interval")
    REFUSED = {
        "use_beam_search": "has no beam search",
        "stop_regex": "stops only at strings and tokens",
        "watermarking": "adds no watermark",
        "session_params": "keeps a session only on /v1/chat/interactive",
        "return_hidden_states": "gives hidden states only in Python",
        "return_routed_experts": "gives routed experts only on /generate, /v1/chat/completions and /v1/messages",
        "thinking_token_budget": "cannot cut reasoning short, though it takes reasoning_effort",
        "repetition_detection": "looks for repetition by repetition_ngram_size and repetition_ngram_threshold",
        **dict.fromkeys(("logprob_token_ids", "token_ids_logprob"), "gives the likeliest tokens' logprobs alone"),
        **dict.fromkeys(("kv_transfer_params", "bootstrap_host"), "does not move its KV cache between servers"),
        **dict.fromkeys(
            ("logits_processors", "custom_logit_processor", "custom_params", "vllm_xargs"), "runs no caller's code"
        ),
    }

    n: int = Field(1, ge=1, le=1)  # For the protocols that have room for one reply.
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, validation_alias=spelled("seed", "sampling_seed"))
    stop: StopString | StopStrings | None = None
    session_id: _SessionId = -1
    response_format: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = Field(None, validation_alias=spelled("guided_json", "json_schema"))
    guided_regex: str | None = Field(None, validation_alias=spelled("guided_regex", "regex"))
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = Field(None, validation_alias=spelled("guided_grammar", "ebnf"))

    def config(
        self, max_tokens: int | None, *, stop: Sequence[str] = (), wanted: dict[str, Any] | None = None, **more: Any
    ) -> dict[str, Any]:
        """The fields of a GenerationConfig that the request sets. No limit is the rest of the context.

        `stop` and `wanted` are the protocol's own fields for stop strings and a response format.
        """
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        fields = {name: getattr(self, name) for name in _ConfigFields.model_fields} | more
        fields |= {"stop_words": [word for word in (*stops, *stop) if word], "random_seed": self.seed}
        given = {name: value for name, value in fields.items() if value is not None}
        return given | {"max_new_tokens": max_tokens and min(max_tokens, INT32_MAX), **self._format(wanted)}

    def params_of(
        self, field: str, prompts: Sequence[Prompt | TokenIds], config: dict[str, Any], **more: Any
    ) -> GenerateParams:
        return super().params_of(field, prompts, config, **{"n": self.n, "session_id": self.session_id} | more)

    def _format(self, wanted: dict[str, Any] | None) -> dict[str, Any]:
        given = [each for each in (self.response_format, wanted) if each is not None and each.get("type") != "text"]
        given += self.formats() + (self.structured_outputs.formats() if self.structured_outputs else [])
        if any(other != given[0] for other in given):
            message = "the reply is given two formats, among response_format, structured_outputs and guided_*; keep one"
            raise HttpError(message, "response_format")
        return {"response_format": given[0]} if given else {}


class RawTokens(Fields):
    """LMDeploy's extras for callers who work in token ids."""

    input_ids: Items[TokenId] | None = None
    image_data: ImageData | None = None
    return_token_ids: bool = False
    return_logprob: bool = False
    return_routed_experts: bool = False

    def prompt_from(self, field: str, given: Prompt | None) -> tuple[str, Prompt | TokenIds]:
        """The field that holds the prompt, `field` or `input_ids`, and that prompt with any `image_data`."""
        if bool(given) == (self.input_ids is not None):
            raise HttpError(f"specify exactly one of {field} and input_ids, and not empty", field)
        images = image_parts(self.image_data)
        if not given:
            return "input_ids", TokenIds(self.input_ids or [], images)
        if images and not isinstance(given, str):
            raise HttpError(f"image_data goes with input_ids or a string; put the images in {field}", "image_data")
        return field, [{"role": "user", "content": [given, *images]}] if images else given

    def has_raw_outputs(self) -> bool:
        return self.return_token_ids or self.return_logprob or self.return_routed_experts

    def raw_outputs(self, piece: Piece) -> dict[str, Any]:
        outputs: dict[str, Any] = {"output_ids": sliced(piece.token_ids)} if self.return_token_ids else {}
        if self.return_logprob:
            outputs["output_token_logprobs"] = pairs(piece.token_ids, piece.logprobs)
        if self.return_routed_experts and piece.finish_reason:
            outputs["routed_experts"] = routed_experts(piece)
        return outputs


def routed_experts(piece: Piece) -> Sliced | None:
    routes = piece.routed_experts
    return None if routes is None else Sliced(lambda: (to_json(entry.tolist()) for entry in routes))


def image_parts(sources: ImageData | None) -> list[dict[str, Any]]:
    listed = sources if isinstance(sources, list) else [sources] if sources else []
    return [{"type": "image_url", "image_url": source} for source in listed]
