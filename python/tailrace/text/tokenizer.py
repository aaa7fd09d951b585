"""LMDeploy's Tokenizer class."""

import codecs
import dataclasses
import os
from typing import Any

from tailrace._loading.hub import model_folder
from tailrace._options import TEXT, TOKEN_ID, list_of
from tailrace.text.vocabulary import Vocabulary, load_vocabulary


@dataclasses.dataclass
class DetokenizeState:
    """How far `Tokenizer.detokenize_incrementally` has read. `ids_offset` may start past a prompt."""

    ids_offset: int = 0
    _unfinished: bytes = dataclasses.field(default=b"", repr=False)
    _started: bool | None = dataclasses.field(default=None, repr=False)


class _Encoding(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def token_ids(name: str, ids: Any) -> list[int]:
    """A plain list from a list, an array or a tensor."""
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    list_of(TOKEN_ID).check(name, listed)
    return list(map(int, listed))


class Tokenizer:
    """A checkpoint's tokenizer, by folder or Hub id. No code of the checkpoint's is run."""

    def __init__(self, model_path: str | os.PathLike[str], trust_remote_code: bool = False) -> None:
        self._vocabulary = load_vocabulary(model_folder(model_path, weights=False))

    @classmethod
    def _over(cls, vocabulary: Vocabulary) -> "Tokenizer":
        tokenizer = cls.__new__(cls)
        tokenizer._vocabulary = vocabulary
        return tokenizer

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.codec.size

    @property
    def bos_token_id(self) -> int | None:
        return self._vocabulary.bos_id

    @property
    def eos_token_id(self) -> int | None:
        return self._vocabulary.eos_id

    def get_vocab(self) -> dict[str, int]:
        return self._vocabulary.codec.spellings()

    def encode(self, s: str, add_bos: bool = True, add_special_tokens: bool = True) -> list[int]:
        """`add_bos=False` takes a leading BOS off. True adds none that the tokenizer would not."""
        TEXT.check("the text to encode", s)
        ids = self._vocabulary.encode([s])[0]
        if add_special_tokens:
            ids = self._vocabulary.opened(ids) + self._vocabulary.suffix
        return ids[1:] if not add_bos and ids[:1] == [self.bos_token_id] else ids

    def __call__(self, s: str | list[str]) -> Any:
        """`input_ids` and `attention_mask`, as keys and as attributes."""
        if isinstance(s, list):
            rows = [self.encode(text) for text in s]
            return _Encoding(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])
        ids = self.encode(s)
        return _Encoding(input_ids=ids, attention_mask=[1] * len(ids))

    def decode(self, t: Any, offset: int | None = None, skip_special_tokens: bool = True) -> str:
        """The text of `t[offset:]`. After an offset, a leading space is kept."""
        ids = token_ids("the ids to decode", t)
        text = self._vocabulary.to_bytes(ids[offset:], bool(skip_special_tokens)).decode(errors="replace")
        return text if offset else self._at_start(text)

    def detokenize_incrementally(
        self,
        all_input_ids: Any,
        state: DetokenizeState,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
    ) -> tuple[str, DetokenizeState]:
        """The text gained since `state`, less a character that is not yet complete, and the next state."""
        ids = token_ids("the ids to decode", all_input_ids[state.ids_offset :])
        data = state._unfinished + self._vocabulary.to_bytes(ids, bool(skip_special_tokens))
        text, used = codecs.utf_8_decode(data, "replace", False)
        started = state.ids_offset > 0 if state._started is None else state._started
        after = DetokenizeState(len(all_input_ids), data[used:], started or bool(text))
        return text if started else self._at_start(text), after

    def indexes_containing_token(self, token: str) -> list[int]:
        """The ids that `bad_words` bans for this word."""
        TEXT.check("token", token)
        return list(self._vocabulary.tokens_for_word(token))

    def _at_start(self, text: str) -> str:
        return text.removeprefix(" ") if self._vocabulary.codec.prefixes_space else text
