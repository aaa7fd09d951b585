"""Intern-S1's tokenizer: Qwen's, and three SentencePiece models for molecules, their names and proteins."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import sentencepiece

from tailrace._core import CheckpointError
from tailrace.text.byte_level import spell
from tailrace.text.codec import Piece, PlainCodec
from tailrace.text.files import AddedToken, TextSettings, read_bytes, read_text, reading
from tailrace.text.smiles import molecules
from tailrace.text.tokenizers_codec import from_merges

# After Qwen's words and its own added tokens come each model's pieces, and then the tags that choose it.
_QWENS_ADDED_TOKENS = 26
_TAGS = {"SMILES": ("SMILES", "SELFIES"), "IUPAC": ("IUPAC",), "FASTA": ("FASTA",)}
_FILES = ("vocab.json", "merges.txt", *(f"tokenizer_{name}.model" for name in _TAGS))
_PROTEIN = re.compile("[A-Z]{27,}")
# These two are ordinary text, between which nothing is detected.
_FORMULA_TAG = re.compile("</?MOLFORMULA>")
_SPACE = "\u2581"


class _Notation:
    """One of the three models. Its ids start at `first`."""

    def __init__(self, path: Path, first: int) -> None:
        with reading(path):
            self.model = sentencepiece.SentencePieceProcessor(model_proto=read_bytes(path))
            pieces = map(self.model.id_to_piece, range(self.model.get_piece_size()))
            self.ids: dict[str, int] = {piece: first + place for place, piece in enumerate(pieces)}
            self.unknown: str = self.model.id_to_piece(self.model.unk_id())

    def id_of(self, piece: str) -> int | None:
        return None if piece == self.unknown else self.ids.get(piece)


class InternS1Codec(PlainCodec):
    def __init__(self, folder: Path, settings: TextSettings) -> None:
        if absent := [name for name in _FILES if not (folder / name).is_file()]:
            raise CheckpointError(
                f"{folder} lacks {', '.join(absent)}, which Intern-S1's tokenizer needs. Copy its files from the model "
                "that this one was made from"
            )
        with reading(folder / "merges.txt"):
            merges = read_text(folder / "merges.txt")
        with reading(folder / "vocab.json"):
            bare = dataclasses.replace(settings, tokenizer_class="Qwen2Tokenizer", added_tokens=[], special_texts=[])
            self._words = from_merges(read_text(folder / "vocab.json"), merges, bare)

        self._notations: dict[str, _Notation] = {}
        self._opening: dict[int, _Notation] = {}
        self._pieces: dict[int, tuple[str, str]] = {}  # Each with its model's name.
        tags: dict[str, int] = {}
        size = self._words.size + _QWENS_ADDED_TOKENS
        for name, own_tags in _TAGS.items():
            notation = self._notations[name] = _Notation(folder / f"tokenizer_{name}.model", size)
            self._pieces |= {token_id: (name, piece) for piece, token_id in notation.ids.items()}
            size += len(notation.ids)
            for tag in own_tags:
                self._opening[size] = notation
                tags |= {f"<{tag}>": size, f"</{tag}>": size + 1}
                size += 2

        for token in settings.added_tokens:
            is_taken = token.id in self._pieces or token.id in tags.values()
            if tags.get(token.text, None if is_taken else token.id) != token.id:
                raise CheckpointError(
                    f"{folder}: tokenizer_config.json gives {token.text} the id {token.id}, which does not fit the "
                    "sizes of Intern-S1's vocabularies. Copy all the tokenizer's files from one model"
                )
        # Users write the tags and read them, so they are never special.
        others = [token for token in settings.added_tokens if token.text not in tags]
        special = [text for text in settings.special_texts if text not in tags]
        ordinary = [AddedToken(text, token_id, special=False) for text, token_id in tags.items()]
        super().__init__(dataclasses.replace(settings, added_tokens=others, special_texts=special), size, ordinary)
        if unplaced := [text for text in special if self.token_id(text) is None]:
            raise CheckpointError(
                f"{folder}: tokenizer_config.json names {unplaced[0]}, but gives it no id. List it in "
                "`added_tokens_decoder`"
            )

    def encode_pieces(self, pieces: list[Piece]) -> list[int]:
        composed = [unicodedata.normalize("NFC", piece) if isinstance(piece, str) else piece for piece in pieces]
        ids: list[int] = []
        notations: list[_Notation | None] = [None]
        depth = 0  # Of open tags, a formula's too.
        for part in self._parts(composed):
            if isinstance(part, int):
                ids.append(part)
                if part in self._opening:
                    notations.append(self._opening[part])
                    depth += 1
                elif part - 1 in self._opening:
                    del notations[max(len(notations) - 1, 1) :]
                    depth = max(depth - 1, 0)
                continue
            for text, is_tag in _cut(part, _FORMULA_TAG.finditer(part)):
                if is_tag:
                    ids += self._as_words(text, notations[-1])
                    depth = max(depth + (-1 if "/" in text else 1), 0)
                    continue
                for run, notation in [(text, None)] if depth else self._detected(text):
                    ids += self._in_notation(run, notation or notations[-1])
        return ids

    def _detected(self, text: str) -> Iterator[tuple[str, _Notation | None]]:
        for outer, is_molecule in _cut(text, molecules(text)):
            around = self._notations["SMILES"] if is_molecule else None
            for inner, is_protein in _cut(outer, _PROTEIN.finditer(outer)):
                yield inner, self._notations["FASTA"] if is_protein else around

    def _in_notation(self, text: str, notation: _Notation | None) -> list[int]:
        if notation is None:
            return self._plain_encode(text, first=False)
        ids: list[int] = []
        for piece in notation.model.encode(text, out_type=str):
            known = notation.id_of(piece)
            ids += self._as_words(piece, notation) if known is None else [known]
        return ids

    def _as_words(self, text: str, notation: _Notation | None) -> list[int]:
        """Cut as Qwen would. Within a notation, a word that is also one of its pieces takes that piece's id."""
        words = self._plain_encode(text, first=False)
        if notation is None:
            return words
        return [notation.id_of(spell(self._words.token_bytes(word))) or word for word in words]

    def _plain_encode(self, text: str, first: bool) -> list[int]:
        return self._words.encode([text.replace(_SPACE, " ")])[0]

    def _plain_bytes(self, token_id: int) -> bytes:
        if token_id in self._pieces:
            return self._pieces[token_id][1].replace(_SPACE, " ").encode()
        return self._words.token_bytes(token_id)

    def _plain_id(self, spelling: str) -> int | None:
        return self._words.token_id(spelling)

    def _plain_spellings(self) -> dict[str, int]:
        pieces = {f"<|{name}_{piece}|>": token_id for token_id, (name, piece) in self._pieces.items()}
        return self._words.spellings() | pieces


def _cut(text: str, matches: Iterable[re.Match[str]]) -> Iterator[tuple[str, bool]]:
    """The whole text in parts, each with whether it is a match."""
    done = 0
    for match in matches:
        if match.start() > done:
            yield text[done : match.start()], False
        yield match[0], True
        done = match.end()
    if done < len(text):
        yield text[done:], False
