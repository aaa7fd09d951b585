"""A request whose tokens and logits come back as the engine gives them, with no text made."""

import dataclasses
from typing import Any

from tailrace import _core
from tailrace._runtime.dispatcher import Job


@dataclasses.dataclass
class RawOutput:
    index: int
    finish_reason: str | None
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logits: Any = None
    prompt_logprobs: list[float] = dataclasses.field(default_factory=list)
    error_code: str = ""
    error_message: str = ""


class RawJob(Job[RawOutput]):
    def advance(self, update: _core.Update) -> list[RawOutput]:
        if update.finish_reason in ("error", "abort"):
            return [self.fail(update.error_code, update.error_message or "the pipeline was closed or put to sleep")]
        self.finished = update.finish_reason is not None
        return [RawOutput(self.index, update.finish_reason, update.token_ids, update.logits, update.prompt_logprobs)]

    def fail(self, code: str, message: str) -> RawOutput:
        self.finished = True
        return RawOutput(self.index, "error", error_code=code, error_message=message)
