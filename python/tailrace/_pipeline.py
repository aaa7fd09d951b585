"""LMDeploy's pipeline."""

import contextlib
import copy
import functools
import os
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from typing import Any, cast

from tailrace._core import InvalidArgumentError
from tailrace._engine_config import EngineConfig, SpeculativeConfig, TurbomindEngineConfig, VisionConfig
from tailrace._generation_config import GenerationConfig
from tailrace._loading.hub import model_folder
from tailrace._log import logger, notice, set_level
from tailrace._options import (
    TEXT,
    WORDS,
    Rule,
    check,
    ignored_options,
    instance,
    integer,
    is_integer,
    list_of,
    one_of,
    optional,
    suggestion,
)
from tailrace._pooling.calls import PoolingCalls
from tailrace._pooling.pooler import Pooler
from tailrace._pooling.recipe import read_recipe
from tailrace._response import GenOut, Response
from tailrace._runtime import scoring
from tailrace._runtime.runner import Batch, Runner
from tailrace._session import Session
from tailrace._training import TrainingCalls
from tailrace.text.media_options import MediaOptions
from tailrace.text.prompts import Prompt, as_batch
from tailrace.text.template_config import ChatTemplateConfig
from tailrace.text.templates import MODELS, BaseChatTemplate
from tailrace.text.token_prompts import TokenPrompt
from tailrace.text.tokenizer import Tokenizer
from tailrace.vision.reader import ImageMemory
from tailrace.vision.sources import ImagePolicy

Configs = GenerationConfig | list[GenerationConfig] | None
Prompts = list[Prompt | TokenPrompt]
AdapterNames = str | list[str | None] | None

_ENGINE_CONFIG = optional(instance(EngineConfig, "a TurbomindEngineConfig or PytorchEngineConfig"))
_TEMPLATE_CONFIG = optional(instance(ChatTemplateConfig, "a ChatTemplateConfig"))
_SPECULATIVE_CONFIG = optional(instance(SpeculativeConfig, "a SpeculativeConfig"))
_GENERATION_CONFIG = instance(GenerationConfig, "a GenerationConfig")
_SESSION = instance(Session, "a Session from pipe.session()")
VARIABLES = Rule(
    lambda value: (
        isinstance(value, dict)
        and all(isinstance(name, str) and name not in ("self", "messages", "sequence_start") for name in value)
    ),
    "a dict of the template's variables, other than the messages",
)
_TEMPLATE_VARIABLES = ("tools", "enable_thinking", "reasoning_effort")
_SAMPLING_KEYWORDS = ("request_output_len", "top_k", "top_p", "temperature", "repetition_penalty", "ignore_eos")
_SESSION_ID = optional(Rule(lambda value: is_integer(value) or _SESSION.holds(value), "an integer or a Session"))
# With other values, LMDeploy 0.6 continues the tokens that it holds for the session.
_WHOLE_SEQUENCE = {"sequence_start": True, "sequence_end": True, "step": 0}
_MEDIA_KEYWORDS = ("media_io_kwargs", "mm_processor_kwargs")


def _with_media_options(prompts: Prompts, keywords: dict[str, Any]) -> Prompts:
    """Takes them out of `keywords`."""
    options = MediaOptions(*(keywords.pop(name, None) for name in _MEDIA_KEYWORDS))
    return [prompt if isinstance(prompt, TokenPrompt) else options.applied_to(prompt) for prompt in prompts]


def _refuse_keywords(keywords: dict[str, Any], known: Sequence[str]) -> None:
    for name in keywords:
        if name not in known:
            fields = {GenerationConfig: "gen_config", TurbomindEngineConfig: "backend_config"}
            homes = (f"; set it in {home}={kind.__name__}(...)" for kind, home in fields.items() if hasattr(kind, name))
            raise InvalidArgumentError(f"there is no keyword {name!r}{next(homes, suggestion(name, list(known)))}")


class Pipeline(PoolingCalls, TrainingCalls):
    """A loaded model. Any number of threads may call it at once; their requests share the engine's batches."""

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        backend_config: EngineConfig | None = None,
        chat_template_config: ChatTemplateConfig | None = None,
        log_level: str | int = "WARNING",
        max_log_len: int | None = None,
        trust_remote_code: bool = False,
        speculative_config: SpeculativeConfig | None = None,
        allowed_media_domains: list[str] | None = None,
        *,
        model_name: str | None = None,
        vision_config: VisionConfig | None = None,
        **keywords: Any,
    ) -> None:
        _refuse_keywords(keywords, known=())
        _ENGINE_CONFIG.check("backend_config", backend_config)
        _TEMPLATE_CONFIG.check("chat_template_config", chat_template_config)
        _SPECULATIVE_CONFIG.check("speculative_config", speculative_config)
        optional(integer(0)).check("max_log_len", max_log_len)
        optional(TEXT).check("model_name", model_name)
        optional(instance(VisionConfig, "a VisionConfig")).check("vision_config", vision_config)
        optional(WORDS).check("allowed_media_domains", allowed_media_domains)
        set_level(log_level)
        if vision_config and (changed := ignored_options(vision_config)):
            notice(
                f"these options of VisionConfig tune LMDeploy's internals and have no effect here: {', '.join(changed)}"
            )
        self._image_policy = ImagePolicy(trusted=True, domains=tuple(allowed_media_domains or ()))
        config = copy.copy(backend_config) or TurbomindEngineConfig()
        check(config)
        if speculative_config:
            speculative_config.__post_init__()  # It may have changed since it was built.
        model_name = model_name or config.model_name
        if chat_template_config is None and model_name and model_name in MODELS:
            chat_template_config = ChatTemplateConfig(model_name)

        folder = model_folder(model_path, weights=True, download_dir=config.download_dir, revision=config.revision)
        self._model: Runner | Pooler
        if recipe := read_recipe(folder, config):
            if chat_template_config is not None:
                raise InvalidArgumentError("a chat template is set, but this model does not chat; leave it out")
            self._model = self._pooler = Pooler(folder, recipe, config, speculative_config)
        else:
            self._model = Runner(folder, config, chat_template_config, max_log_len, speculative_config)
        info = self._model.info
        config.session_len, config.max_batch_size = info.session_len, info.max_batch_size
        config.model_format = info.model_format
        self.backend_config = config
        self.model_name = model_name or os.fspath(model_path)
        self.session_len = info.session_len
        self.tokenizer = Tokenizer._over(self._model.vocabulary)

    @property
    def _runner(self) -> Runner:
        if self._pooler and (refusal := self._pooler.refusal("generate")):
            raise refusal
        return cast("Runner", self._model)

    @property
    def chat_template(self) -> BaseChatTemplate:
        return self._runner.encoder.template

    @chat_template.setter
    def chat_template(self, template: BaseChatTemplate) -> None:
        instance(BaseChatTemplate, "an instance of BaseChatTemplate").check("chat_template", template)
        self._runner.encoder.template = template

    @property
    def engine(self) -> "Pipeline":
        """The pipeline itself, for scripts that reach `tokenizer` or `close` through LMDeploy's inner objects."""
        return self

    async_engine = engine

    def __call__(self, prompts: Any, gen_config: Configs = None, **keywords: Any) -> Any:
        """As `infer`. Without a `gen_config`, LMDeploy 0.5's sampling keywords make one."""
        sampling = {name: keywords.pop(name) for name in _SAMPLING_KEYWORDS if name in keywords}
        if sampling and gen_config is not None:
            logger.warning("gen_config is given, so these keywords have no effect: %s", ", ".join(sampling))
        elif sampling:
            gen_config = GenerationConfig(max_new_tokens=sampling.pop("request_output_len", 512), **sampling)
        return self.infer(prompts, gen_config, **keywords)

    def infer(
        self,
        prompts: Any,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: AdapterNames = None,
        use_tqdm: bool = False,
        **keywords: Any,
    ) -> Any:
        """A Response for one prompt. For a list, or with `n` above 1, a flat list of each prompt's in order."""
        listed, alone = as_batch(prompts)
        batch = self._prepare(listed, gen_config, False, do_preprocess, adapter_name=adapter_name, **keywords)
        with contextlib.closing(batch.results()) as results:
            if use_tqdm:
                from tqdm import tqdm

                responses = list(tqdm(results, total=len(batch), unit="reply"))
            else:
                responses = list(results)
        return _in_order(responses, alone)

    batch_infer = infer

    async def async_batch_infer(
        self, prompts: Any, gen_config: Configs = None, do_preprocess: bool = True, **keywords: Any
    ) -> Any:
        """`infer`, on an event loop. Cancelling the task cancels the requests."""
        import asyncio

        from tailrace._runtime import awaiting

        listed, alone = as_batch(prompts)
        batch = await asyncio.to_thread(self._prepare, listed, gen_config, False, do_preprocess, **keywords)
        return _in_order([response async for response in awaiting.results(batch)], alone)

    def stream_infer(self, prompts: Any, *positional: Any, **keywords: Any) -> Generator[Response, None, None]:
        """Yields what each reply gains, with `index` naming the reply. Dropping the iterator cancels the rest.

        The parameters are `sessions`, `gen_config`, `do_preprocess`, `adapter_name` and `stream_response`, in that
        order; `sessions` may be left out. Other keywords are those of `infer`.
        """
        first = positional[0] if positional else keywords.get("sessions")
        first = first[0] if isinstance(first, list) and first else first
        older = isinstance(first, GenerationConfig) or (len(positional) > 1 and isinstance(positional[1], bool))
        if positional and (older or "sessions" in keywords):
            positional = (keywords.pop("sessions", None), *positional)
        return self._stream_infer(prompts, *positional, **keywords)

    def _stream_infer(
        self,
        prompts: Any,
        sessions: Session | list[Session] | None = None,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: AdapterNames = None,
        stream_response: bool = True,
        **keywords: Any,
    ) -> Generator[Response, None, None]:
        listed, _ = as_batch(prompts)
        if sessions is not None:
            sessions = sessions if isinstance(sessions, list) else [sessions]
            _one_for_each("sessions", sessions, listed)
            list_of(_SESSION).check("sessions", sessions)
        batch = self._prepare(listed, gen_config, stream_response, do_preprocess, adapter_name=adapter_name, **keywords)
        if sessions:
            _one_reply_each(batch, sessions)
        return _recorded(batch, sessions, listed) if sessions else batch.results()

    async def generate(
        self,
        messages: Any = None,
        session_id: int | Session | None = None,
        gen_config: GenerationConfig | None = None,
        *,
        input_ids: Any = None,
        stream_response: bool = True,
        do_preprocess: bool = True,
        **keywords: Any,
    ) -> AsyncGenerator[GenOut, None]:
        """`stream_infer` for one prompt, on an event loop. Cancelling the task cancels the request."""
        import asyncio

        from tailrace._runtime import awaiting

        _SESSION_ID.check("session_id", session_id)
        for name, usual in _WHOLE_SEQUENCE.items():
            expected = f"{usual} and send the whole conversation, as generate keeps no history"
            Rule(one_of(usual).holds, expected).check(name, keywords.pop(name, usual))
        listed = _one_prompt(messages, input_ids)
        batch = await asyncio.to_thread(self._prepare, listed, gen_config, stream_response, do_preprocess, **keywords)
        session = session_id if isinstance(session_id, Session) else None
        if session:
            _one_reply_each(batch, [session])
        with _attached(batch, [session] if session else [], listed):
            async with contextlib.aclosing(awaiting.results(batch)) as results:
                async for response in results:
                    if session:
                        session._record(response)
                    yield GenOut(**vars(response))

    def chat(
        self,
        prompt: Any,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
        adapter_name: str | None = None,
        do_preprocess: bool = True,
        **keywords: Any,
    ) -> Any:
        """One more turn. Returns the Session, or with `stream_response` an iterator that updates it on ending."""
        optional(_SESSION).check("session", session)
        session = session or Session()
        listed, alone = as_batch(prompt)
        if not alone:
            raise InvalidArgumentError("chat takes one prompt, not a list of them; use infer for a batch")
        listed = _with_media_options(listed, keywords)  # So that later turns see this one as it was.
        if isinstance(listed[0], TokenPrompt):
            raise InvalidArgumentError("chat keeps its history as text, so it takes no token ids; use infer")
        whole: Prompts = [session._conversation(listed[0])]
        images = dict(session._images) if session.history else {}
        batch = self._prepare(
            whole, gen_config, stream_response, do_preprocess, images, adapter_name=adapter_name, **keywords
        )
        _one_reply_each(batch, [session])
        responses = _recorded(batch, [session], listed, images)
        if stream_response:
            return responses
        list(responses)
        return session

    def session(self) -> Session:
        return Session()

    def get_ppl(self, input_ids: Any, *, adapter_name: str | None = None) -> list[float]:
        """The mean cross-entropy (not its exponential) of a list of ids, or of each of a list of them."""
        return scoring.mean_losses(self._runner, input_ids, _adapter(adapter_name))

    def get_logits(
        self,
        input_ids: Any,
        input_embeddings: Any = None,
        input_embedding_ranges: Any = None,
        *,
        adapter_name: str | None = None,
    ) -> Any:
        """Logits of shape [sequences, longest, vocabulary], with zeros past each sequence's end."""
        return scoring.padded_logits(
            self._runner, input_ids, input_embeddings, input_embedding_ranges, _adapter(adapter_name)
        )

    def close(self) -> None:
        """Aborts what is running and frees the model's memory."""
        self._model.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(
        self,
        prompts: Prompts,
        gen_config: Configs,
        stream: bool,
        templated: bool,
        memory: ImageMemory | None = None,
        /,
        adapter_name: AdapterNames = None,
        **keywords: Any,
    ) -> Batch[Response]:
        _refuse_keywords(keywords, known=(*_TEMPLATE_VARIABLES, *_MEDIA_KEYWORDS, "chat_template_kwargs"))
        prompts = _with_media_options(prompts, keywords)
        given = keywords.get("chat_template_kwargs") or {}
        VARIABLES.check("chat_template_kwargs", given)
        variables = {name: keywords[name] for name in _TEMPLATE_VARIABLES if keywords.get(name) is not None} | given
        if variables and not templated:
            raise InvalidArgumentError(f"{', '.join(variables)} needs the chat template; remove do_preprocess=False")
        if variables and any(isinstance(prompt, TokenPrompt) for prompt in prompts):
            raise InvalidArgumentError(f"{', '.join(variables)} needs the chat template; give messages, not token ids")
        if isinstance(gen_config, list):
            _one_for_each("gen_config", gen_config, prompts)
            list_of(_GENERATION_CONFIG).check("gen_config", gen_config)
            configs = gen_config
        else:
            optional(_GENERATION_CONFIG).check("gen_config", gen_config)
            configs = [gen_config or GenerationConfig()] * len(prompts)
        adapters = adapter_name if isinstance(adapter_name, list) else [adapter_name] * len(prompts)
        _one_for_each("adapter_name", adapters, prompts)
        return self._runner.prepare(
            prompts,
            configs,
            stream=bool(stream),
            templated=bool(templated),
            variables=variables,
            policy=self._image_policy,
            adapters=list(map(_adapter, adapters)),
            memory=memory,
        )


def _in_order(responses: list[Response], alone: bool) -> Response | list[Response]:
    return responses[0] if alone and len(responses) == 1 else sorted(responses, key=lambda response: response.index)


def _adapter(name: str | None) -> str:
    optional(TEXT).check("adapter_name", name)
    return name or ""


def _one_for_each(name: str, items: Sequence[object], prompts: Sequence[object]) -> None:
    if len(items) != len(prompts):
        raise InvalidArgumentError(f"{name} has {len(items)} items for {len(prompts)} prompts; give one for each")


def _one_prompt(messages: Any, input_ids: Any) -> Prompts:
    if (messages is None) == (input_ids is None):
        raise InvalidArgumentError("generate needs exactly one of messages and input_ids")
    listed, alone = as_batch(messages if input_ids is None else input_ids)
    if input_ids is not None and not (len(listed) == 1 and isinstance(listed[0], TokenPrompt)):
        raise InvalidArgumentError("input_ids must be one prompt's token ids, at least one; call generate for each")
    if input_ids is None and not alone:
        raise InvalidArgumentError("generate takes one prompt, not a list of them; call it for each, or use infer")
    return listed


def _one_reply_each(batch: Batch[Response], sessions: list[Session]) -> None:
    if len(batch) != len(sessions):
        raise InvalidArgumentError("a session holds one reply; set n to 1, or call without a session")


@contextlib.contextmanager
def _attached(batch: Batch[Response], sessions: list[Session], prompts: Prompts) -> Iterator[None]:
    """Meanwhile, each session's `abort` reaches its reply."""
    for index, session in enumerate(sessions):
        session.prompt, session.response = prompts[index], None
        session._cancel = functools.partial(batch.cancel, index)
    try:
        yield
    finally:
        for session in sessions:
            session._cancel = None


def _recorded(
    batch: Batch[Response], sessions: list[Session], prompts: Prompts, images: ImageMemory | None = None
) -> Generator[Response, None, None]:
    """The batch's results, each also added to its session.

    A turn of `chat` has `images`, and joins the history with them if it runs to its end.
    """
    with _attached(batch, sessions, prompts), contextlib.closing(batch.results()) as results:
        for response in results:
            session = sessions[response.index]
            whole = session._record(response)
            if images is not None and whole.finish_reason in ("stop", "length"):
                session.history.append((prompts[response.index], whole.text))
                session._images = images
            yield response


def pipeline(model_path: str | os.PathLike[str], *positional: Any, **keywords: Any) -> Pipeline:
    """Loads a model from a folder or a Hub id. The parameters are Pipeline's.

    LMDeploy 0.5 had `model_name` in second place; a string there, or None before an engine config, is taken as that.
    """
    named = positional and isinstance(positional[0], str)
    if named or (len(positional) > 1 and positional[0] is None and isinstance(positional[1], EngineConfig)):
        return Pipeline(model_path, *positional[1:], model_name=positional[0], **keywords)
    if positional == (None,) and "backend_config" in keywords:
        positional = ()
    return Pipeline(model_path, *positional, **keywords)
