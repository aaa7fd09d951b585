"""The request fields that several protocols share."""

from typing import Annotated, Any

from pydantic import Field

from tailrace._options import INT32_MAX
from tailrace.server import limits
from tailrace.server.errors import HttpError
from tailrace.server.orders import TokenIds
from tailrace.server.replies import Piece
from tailrace.server.routing import Body, Items
from tailrace.server.wire import finite
from tailrace.text.prompts import Prompt

TokenId = Annotated[int, Field(ge=0, le=INT32_MAX)]
TokenCount = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(max_length=limits.STOP_STRING_CHARACTERS)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)]
Tools = Items[dict[str, Any]]
ImageData = str | dict[str, Any] | Items[str | dict[str, Any]]
_Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=limits.LISTED_TOKENS)]


class Sampling(Body):
    """Each of these, bar `seed`, `stop` and `session_id`, is the GenerationConfig field of the same name."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0, le=INT32_MAX)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: _Biases | None = None
    min_new_tokens: int | None = Field(None, ge=0, le=INT32_MAX)
    ignore_eos: bool | None = None
    stop_token_ids: list[TokenId] | None = Field(None, max_length=limits.LISTED_TOKENS)
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    repetition_ngram_size: int | None = None
    repetition_ngram_threshold: int | None = None
    return_routed_experts: bool | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: StopString | StopStrings | None = None
    session_id: int = -1

    def config(self, max_tokens: int | None, **more: Any) -> dict[str, Any]:
        """The fields of a GenerationConfig that the request sets. No limit is the rest of the context."""
        fields = {name: getattr(self, name) for name in Sampling.model_fields if name != "session_id"} | more
        stop, seed = fields.pop("stop"), fields.pop("seed")
        fields |= {
            "stop_words": list(filter(None, [stop] if isinstance(stop, str) else stop or ())),
            "random_seed": seed,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        return given | {"max_new_tokens": max_tokens and min(max_tokens, INT32_MAX)}


class RawTokens(Body):
    """LMDeploy's extras for callers who work in token ids."""

    input_ids: Items[TokenId] | None = None
    image_data: ImageData | None = None
    return_token_ids: bool = False
    return_logprob: bool = False
    media_io_kwargs: dict[str, Any] | None = Field(None, max_length=0)
    mm_processor_kwargs: dict[str, Any] | None = Field(None, max_length=0)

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

    def raw_outputs(self, piece: Piece) -> dict[str, Any]:
        outputs: dict[str, Any] = {"output_ids": piece.token_ids} if self.return_token_ids else {}
        if self.return_logprob:
            outputs["output_token_logprobs"] = [(finite(best[token]), token) for token, best in piece.scored_tokens()]
        return outputs


def image_parts(sources: ImageData | None) -> list[dict[str, Any]]:
    listed = sources if isinstance(sources, list) else [sources] if sources else []
    return [{"type": "image_url", "image_url": source} for source in listed]
