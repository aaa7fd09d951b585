"""What a request returns."""

import dataclasses
from typing import Any, Literal

from tailrace._runtime.tensors import join_rows, tensor_maker

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclasses.dataclass
class Response:
    """A whole reply, or in a stream what the reply has gained; the two counts are always totals."""

    text: str
    generate_token_len: int
    input_token_len: int
    finish_reason: FinishReason | None = None
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None
    logits: Any = None
    last_hidden_state: Any = None
    index: int = 0
    cached_tokens: int = 0
    error_code: str | None = None
    error_message: str | None = None
    routed_experts: Any = dataclasses.field(default=None, repr=False, compare=False)
    prompt_token_ids: list[int] | None = dataclasses.field(default=None, repr=False, compare=False)
    ppl: float | None = dataclasses.field(default=None, repr=False)
    # Only for models that mark these with special tokens, as gpt-oss and Gemma 4 do.
    reasoning_content: str | None = dataclasses.field(default=None, repr=False)
    tool_calls: list[dict[str, Any]] | None = dataclasses.field(default=None, repr=False)

    @property
    def session_id(self) -> int:
        """LMDeploy 0.5's name for `index`."""
        return self.index

    def extend(self, other: "Response") -> "Response":
        """Appends the stream's next item, and returns self."""
        self.text += other.text
        self.token_ids += other.token_ids
        if other.reasoning_content:
            self.reasoning_content = (self.reasoning_content or "") + other.reasoning_content
        self.tool_calls = other.tool_calls or self.tool_calls
        if other.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += other.logprobs
        for name in ("logits", "last_hidden_state"):
            earlier, later = getattr(self, name), getattr(other, name)
            if later is not None:
                setattr(self, name, later if earlier is None else tensor_maker()(join_rows([earlier, later])))
        self.generate_token_len, self.input_token_len = other.generate_token_len, other.input_token_len
        self.finish_reason, self.index, self.cached_tokens = other.finish_reason, other.index, other.cached_tokens
        self.error_code, self.error_message = other.error_code, other.error_message
        self.prompt_token_ids, self.ppl, self.routed_experts = other.prompt_token_ids, other.ppl, other.routed_experts
        return self

    def __str__(self) -> str:
        shown = vars(self) | {"prompt_token_ids": None}
        return "\n".join(f"{name}={value}" for name, value in shown.items() if value is not None)


class GenOut(Response):
    """An item of `Pipeline.generate`: a Response that also answers to LMDeploy's names for such an item."""

    history_token_len = 0

    @property
    def response(self) -> str:
        return self.text

    def to_response(self, index: int = 0) -> Response:
        return dataclasses.replace(Response(**vars(self)), index=index)
