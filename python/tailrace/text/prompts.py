"""From the shapes in which callers give prompts to token ids."""

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from tailrace._core import InvalidArgumentError, Picture, TailraceError
from tailrace.text import content
from tailrace.text.content import ImagePart, MediaPart, Part, UnsupportedPromptError, VideoPart
from tailrace.text.conversation import Message, Texts, as_dict, normalised
from tailrace.text.fitting import is_continued
from tailrace.text.reasoning import ALL_MARKERS
from tailrace.text.shield import BREAK, IMAGE
from tailrace.text.templates import BaseChatTemplate
from tailrace.text.token_prompts import TokenPrompt, is_array, looks_like_ids
from tailrace.text.vocabulary import Vocabulary
from tailrace.text.windows import UNLIMITED, Room, Unfinished
from tailrace.vision.reader import ImageMemory, ImageReader, ImageRows, TiledImage
from tailrace.vision.sources import ImagePolicy

Prompt = str | list[Message] | tuple[Any, ...]

TEXT_ONLY = "this model reads only text; use one of the vision families"
# A prompt of more characters than both of these allow is not even rendered.
_CHARACTERS_A_TOKEN, _CHARACTERS = 64, 2**24


class PromptTooLongError(InvalidArgumentError):
    """Clients look for "prompt is too long" or for "context length", and some read the two counts."""

    def __init__(self, size: str, limit: str, tokens: int = 0) -> None:
        super().__init__(f"the prompt is too long: {size}, {limit}")
        self.tokens = tokens


class Ending(NamedTuple):
    """How a prompt ends, which shows where its reply begins. The texts are shielded."""

    text: str = ""  # All that the template wrote.
    said: str = ""  # The last message's content.
    continues: bool = False  # Whether the reply goes on from that.


class EncodedPrompt(list[int]):
    """Token ids, some of which may only hold the places of images' rows."""

    def __init__(self, ids: list[int]) -> None:
        super().__init__(ids)
        self.pictures: list[tuple[int, Picture]] = []  # Each with its first token.
        self.reply_opening = ""  # As ReplyText has it.
        self.ending = Ending()
        self.whole = True  # Else tokenising stopped, as these are already too many.

    def add_rows(self, rows: ImageRows, control_ids: dict[str, int]) -> None:
        self.pictures.append((len(self), rows.picture))
        ids = [0] * rows.length
        if rows.line_break:
            if rows.line_break not in control_ids:
                raise InvalidArgumentError(f"the tokenizer lacks {rows.line_break}, which images need; use the model's")
            breaks = range(rows.line, rows.length, rows.line + 1)
            ids[rows.line :: rows.line + 1] = [control_ids[rows.line_break]] * len(breaks)
        self.extend(ids)


def as_batch(prompts: Any) -> tuple[list[Prompt | TokenPrompt], bool]:
    """The prompts, and whether the caller gave one alone."""
    if looks_like_ids(prompts):
        return [TokenPrompt(prompts)], True
    if isinstance(prompts, dict):
        prompts = [prompts]
    if is_array(prompts) or (isinstance(prompts, tuple) and (len(prompts) != 2 or all(map(looks_like_ids, prompts)))):
        prompts = list(prompts)
    alone = not isinstance(prompts, list) or (bool(prompts) and isinstance(as_dict(prompts[0]), dict))
    given = [TokenPrompt(each) if looks_like_ids(each) else each for each in ([prompts] if alone else prompts)]
    batch = [list(map(as_dict, prompt)) if isinstance(prompt, list) else prompt for prompt in given]
    for prompt in batch:
        is_conversation = isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)
        if not (is_conversation or isinstance(prompt, (str, tuple, TokenPrompt))):
            raise InvalidArgumentError(
                f"{reprlib.repr(prompt)} is no prompt; give a string, a list of messages (dicts with a role and "
                "content), a list of token ids, or a list of any of these"
            )
    return batch, alone


def as_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, tuple):
        return [content.pair_as_message(prompt)]
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]


def has_images(prompt: Prompt) -> bool:
    """Or videos: whether encoding it may take a while."""
    if not isinstance(prompt, list):
        return isinstance(prompt, tuple)
    given = [message.get("content") for message in prompt]
    return any(
        content.is_media_kind(part) for parts in given for part in (parts if isinstance(parts, list) else [parts])
    )


def snapshot(prompt: Any) -> Any:
    """A copy of its lists and dicts, which the caller may change while a stream has yet to read them."""
    if isinstance(prompt, dict):
        return {key: snapshot(value) for key, value in prompt.items()}
    if isinstance(prompt, (list, tuple)):
        return (list if isinstance(prompt, list) else tuple)(map(snapshot, prompt))
    return prompt


def _characters(value: Any) -> int:
    """Of a prompt's texts. An image's data is none."""
    count, waiting = 0, [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            count += len(item)
        elif isinstance(item, dict) and ("role" in item or not content.is_media_kind(item)):
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item
    return count


def _fitted(prompt: EncodedPrompt, room: Room, limit: str) -> EncodedPrompt | TailraceError:
    if room.keep_last and len(prompt) > room.keep_last:
        if prompt.pictures:
            return InvalidArgumentError("a prompt with images or videos cannot be truncated; shorten it yourself")
        del prompt[: -room.keep_last]
    if room.most is not None and len(prompt) > room.most:
        size = f"{'at least ' * (not prompt.whole)}{len(prompt)} tokens > {room.most} maximum"
        return PromptTooLongError(size, limit, len(prompt))
    return prompt


def _turns(prompt: Prompt) -> list[tuple[Message, list[Part]]]:
    messages = list(map(normalised, as_messages(prompt)))
    if not messages:
        raise InvalidArgumentError("the conversation is empty; give at least one message")
    return [(message, content.parts_of(message.get("content"))) for message in messages]


def _media_in(turns: list[tuple[Message, list[Part]]]) -> list[MediaPart]:
    return [part for _, parts in turns for part in parts if not isinstance(part, str)]


class PromptEncoder:
    def __init__(
        self, vocabulary: Vocabulary, template: BaseChatTemplate, images: ImageReader | str = TEXT_ONLY
    ) -> None:
        """`images` reads them, or says why there can be none."""
        self._vocabulary = vocabulary
        self._images = images
        self.template = template

    def encode(
        self,
        prompts: list[Prompt],
        templated: bool,
        variables: dict[str, Any],
        policy: ImagePolicy = ImagePolicy(),  # noqa: B008 - It is frozen.
        memory: ImageMemory | None = None,
        room: Room = UNLIMITED,
        limit: str = "",
    ) -> list[EncodedPrompt | TailraceError]:
        """A prompt that cannot be encoded gets its error in place of ids. Blocks while images are fetched.

        `limit` tells a caller whose prompt is past the room why there is no more.
        """
        try:
            for prompt in prompts if room.most is not None else ():
                if (size := _characters(as_messages(prompt))) > (
                    most := max(_CHARACTERS_A_TOKEN * (room.most or 0), _CHARACTERS)
                ):
                    raise PromptTooLongError(f"{size} characters > {most} maximum", limit)
            encoded = self._encode(prompts, templated, variables, policy, memory, room)
            return [_fitted(prompt, room, limit) for prompt in encoded]
        except TailraceError as error:
            if len(prompts) == 1:
                return [error]
        return [self.encode([prompt], templated, variables, policy, memory, room, limit)[0] for prompt in prompts]

    def _encode(
        self,
        prompts: list[Prompt],
        templated: bool,
        variables: dict[str, Any],
        policy: ImagePolicy,
        memory: ImageMemory | None,
        room: Room,
    ) -> list[EncodedPrompt]:
        rendered = [self._render(prompt, templated, variables) for prompt in prompts]
        # All the texts in one call, which a tokenizer spreads over its threads.
        encoded = iter(self._tokenise([ending.text for ending, images in rendered if not images], templated, room))

        def with_images(text: str, images: list[MediaPart]) -> EncodedPrompt:
            def measure(planned: list[TiledImage]) -> int:
                return len(self._with_images(text, planned, templated, room))

            must_fit = room.most is not None and not room.only_counted
            tiled = self._reader().read(images, policy, memory, measure if must_fit else None)
            return self._with_images(text, tiled, templated, room)

        results = [
            with_images(ending.text, images) if images else self._opened(next(encoded), templated)
            for ending, images in rendered
        ]
        for (ending, _), result in zip(rendered, results, strict=True) if templated else ():
            result.ending = ending
            if self.template._has_turns and not (ending.continues and ending.said):
                result.reply_opening = self.template._reply_opening or " " * self._vocabulary.codec.prefixes_space
        return results

    def _reader(self, media: Sequence[MediaPart] = ()) -> ImageReader:
        if isinstance(self._images, str):
            kind = "a video" if any(isinstance(part, VideoPart) for part in media) else "an image"
            raise UnsupportedPromptError(f"the prompt has {kind}, but {self._images}")
        return self._images

    def _render(self, prompt: Prompt, templated: bool, variables: dict[str, Any]) -> tuple[Ending, list[MediaPart]]:
        """The text, with a mark for each image or video, and those."""
        turns = _turns(prompt)
        images = _media_in(turns)
        lead = ""
        if images or not isinstance(self._images, str):
            lead, turns = self._placed(turns, templated and self.template._lone_image_leads and len(images) == 1)
        if not lead:  # Placeholders may put a video ahead of an image that came before it.
            images = _media_in(turns)
        if not templated:
            pieces = (part if isinstance(part, str) else IMAGE for _, parts in turns for part in parts)
            return Ending("".join(pieces)), images
        shield = self._vocabulary.shield
        messages = [self._shielded(message, parts) for message, parts in turns]
        # A template's variables are the program's own, but tools often come from elsewhere.
        outside = {key: shield.value(variables[key]) for key in ("tools", "documents") if key in variables}
        given = messages if isinstance(prompt, list) else messages[0]["content"]
        text = lead + self.template._prompt_for(given, variables | outside)
        return Ending(text, messages[-1]["content"].removeprefix(BREAK), is_continued(messages, variables)), images

    def _placed(
        self, turns: list[tuple[Message, list[Part]]], may_lead: bool
    ) -> tuple[str, list[tuple[Message, list[Part]]]]:
        """What goes ahead of the first turn, and the turns with their images in place."""
        tiling = self._reader(_media_in(turns)).tiling
        lead, placed = "", []
        for message, parts in turns:
            ordered = content.at_placeholders(parts, message["role"], tiling.placeholder, tiling.video_placeholder)
            if ordered is None:
                ordered = content.in_order(parts, tiling.after_image)
                if may_lead and ordered and isinstance(ordered[0], ImagePart):
                    lead, ordered = IMAGE, ordered[1:]
            placed.append((message, ordered))
        return lead, placed

    def _shielded(self, message: Message, parts: list[Part]) -> Message:
        shield = self._vocabulary.shield
        protect = self._shielded_reply if message["role"] == "assistant" else shield.text
        text = BREAK * self.template._encodes_content_apart
        text += "".join(protect(part) if isinstance(part, str) else IMAGE for part in parts)
        if listed := content.listed_texts(message.get("content")):
            text = Texts.of(text, list(map(protect, listed)))
        fields: Message = shield.value(message | {"content": ""})
        return fields | {"content": text}

    def _shielded_reply(self, text: str) -> str:
        """A template must see the markers of the reasoning with which a reply begins, to keep it or to drop it."""
        shield = self._vocabulary.shield.text
        for opener, closer in ALL_MARKERS:
            if opener in self._vocabulary.control_ids or closer in self._vocabulary.control_ids:
                start = text.index(opener) + len(opener) if text.lstrip().startswith(opener) else 0
                thought, closed, answer = text[start:].partition(closer)
                if start or (closed and opener not in thought):
                    return text[:start] + shield(thought) + closed + shield(answer)
        return shield(text)

    def _tokenise(self, texts: list[str], templated: bool, room: Room) -> list[list[int]]:
        return (self._vocabulary.encode_shielded if templated else self._vocabulary.encode)(texts, room)

    def _opened(self, ids: list[int], templated: bool) -> EncodedPrompt:
        has_bos = templated and self.template._writes_bos and self.template.capability != "completion"
        prompt = EncodedPrompt(ids if has_bos else self._vocabulary.opened(ids))
        prompt.whole = not isinstance(ids, Unfinished)
        return prompt

    def _with_images(self, text: str, images: Sequence[TiledImage], templated: bool, room: Room) -> EncodedPrompt:
        first, *rest = text.split(IMAGE)
        if len(rest) != len(images):
            raise InvalidArgumentError(
                f"the chat template gave {len(rest)} places for {len(images)} images; put images in the user's turns"
            )
        texts, spans = [first], []
        for image, after in zip(images, rest, strict=True):
            for piece in (*image, after):
                if isinstance(piece, str):
                    texts[-1] += piece
                else:
                    spans.append(piece)
                    texts.append("")
        opening, *others = self._tokenise(texts, templated, Room(room.most))
        prompt = self._opened(opening, templated)
        prompt.whole &= not any(isinstance(ids, Unfinished) for ids in others)
        reopens = templated and self.template._bos_after_image
        for rows, ids in zip(spans, others, strict=True):
            prompt.add_rows(rows, self._vocabulary.control_ids)
            prompt += self._vocabulary.opened(ids) if reopens and ids else ids
        return prompt
