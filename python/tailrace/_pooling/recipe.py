"""What a checkpoint is for, and how its texts become vectors or scores, as its own files say."""

import dataclasses
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from tailrace._core import CheckpointError, HeadActivation, InvalidArgumentError, Pooling, PoolingRecipe
from tailrace._engine_config import EngineConfig
from tailrace._log import notice
from tailrace._options import BOOLEAN, INT32_MAX, TEXT, TOKEN_ID, Rule, instance, integer, list_of, one_of
from tailrace._pooling.module_files import BODY_SETTINGS_FILES, MODEL_SETTINGS_FILE, MODULES_FILE, Module, read_modules
from tailrace.text.files import ENCODER_TOKENIZERS, read_object

_Value = TypeVar("_Value")

_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice", "ColBERT")
# Under today's names, with the flags of earlier releases, in the order in which those join their results.
_POOLINGS = {
    "cls": (Pooling.first, "pooling_mode_cls_token"),
    "max": (Pooling.max, "pooling_mode_max_tokens"),
    "mean": (Pooling.mean, "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": (Pooling.root_mean, "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": (Pooling.weighted_mean, "pooling_mode_weightedmean_tokens"),
    "lasttoken": (Pooling.last, "pooling_mode_lasttoken"),
}
_ACTIVATIONS = {
    "Identity": HeadActivation.none,
    "Tanh": HeadActivation.tanh,
    "ReLU": HeadActivation.relu,
    "GELU": HeadActivation.gelu,
    "Sigmoid": HeadActivation.sigmoid,
}
_OBJECT = instance(dict, "an object")
_MODE = one_of(*_POOLINGS)
_POOLING_RULES = {
    "pooling_mode": Rule(lambda value: _MODE.holds(value) or list_of(_MODE).holds(value), _MODE.expected),
    "include_prompt": BOOLEAN,
}
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), one_of("sentence_embedding", "scores"))
_MODEL_RULES = {
    "prompts": Rule(
        lambda value: isinstance(value, dict) and all(isinstance(text, str | None) for text in value.values()),
        "an object of strings",
    ),
    "default_prompt_name": TEXT,
    "truncate_dim": integer(1),
    "activation_fn": TEXT,
}
_BODY_RULES = {
    "max_seq_length": integer(1),
    "do_lower_case": BOOLEAN,
    "transformer_task": one_of("feature-extraction", "sequence-classification", "text-generation"),
    "modality_config": _OBJECT,
    "processing_kwargs": _OBJECT,
}
_UNREAD_BODY_FIELDS = (
    *("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)
# What Qwen3-Reranker was trained on. Its first release has this only in its model card.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ messages[0].content }}\n<Query>: {{ messages[1].content }}\n<Document>: {{ messages[2].content }}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclasses.dataclass
class Templating:
    """Texts go through a Jinja template, as messages."""

    source: str | None = None  # None is the checkpoint's chat template.
    in_parts: bool = False
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Recipe:
    gives: Literal["vectors", "scores"] = "vectors"
    engine: PoolingRecipe = dataclasses.field(default_factory=PoolingRecipe)
    scored_words: tuple[str, ...] = ()  # The tokenizer makes these `engine.scored_tokens`.
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    lowercases: bool = False
    truncates_left: bool = False
    templating: Templating | None = None
    normalizes: bool = False
    dimensions: int | None = None
    ranks_by_sigmoid: bool = True
    classifies_by: Literal["softmax", "sigmoid", "none"] = "softmax"
    labels: dict[str, Any] = dataclasses.field(default_factory=dict)  # By their numbers, as strings.


def read_recipe(folder: Path, options: EngineConfig) -> Recipe | None:
    """None for a model that generates text."""
    try:
        config = read_object(folder / "config.json", {}) | (options.hf_overrides or {})
    except CheckpointError:
        return None  # The engine says what is wrong with it.
    names = config.get("architectures")
    architecture = str(names[0]) if isinstance(names, list) and names else ""
    is_encoder = str(config.get("model_type")).lower() in ENCODER_TOKENIZERS
    has_head = architecture.endswith(("ForSequenceClassification", "ForRewardModel"))
    modules = [] if options.task == "generate" else read_modules(folder)
    if options.task == "generate" or not (modules or is_encoder or has_head or options.task != "auto"):
        return None

    if is_encoder:
        _check_encoder(folder, architecture, is_embedder=bool(modules) or options.task == "embed")
    recipe = Recipe()
    body = _read_body_settings(folder, recipe) if modules else {}
    steps = _steps_after_body(folder, modules)
    if modules and (steps or body.get("transformer_task") != "sequence-classification"):
        _follow(folder, steps, recipe)
    elif has_head and (modules or options.task != "embed"):
        _use_own_head(folder, config, is_encoder, architecture, recipe)
    elif options.task == "rerank" and not is_encoder:
        _rerank_by_yes_or_no(config, recipe)
    else:
        is_causal = not is_encoder and config.get("is_causal") is not False and architecture.endswith("ForCausalLM")
        recipe.engine.poolings = [Pooling.last if is_causal else Pooling.mean]
        pooled = "its last token's" if is_causal else "the mean of its tokens'"
        notice(f"the model has no {MODULES_FILE} to say how it pools, so a text's vector is {pooled}, not normalised")
    if modules:
        _read_model_settings(folder, recipe)
    if options.task != "auto" and recipe.gives != {"embed": "vectors", "rerank": "scores"}[options.task]:
        raise InvalidArgumentError(f"task is {options.task!r}, but {folder} gives {recipe.gives}; leave task unset")

    tokenizer = read_object(folder / "tokenizer_config.json", {"truncation_side": one_of("left", "right")})
    recipe.truncates_left = tokenizer.get("truncation_side") == "left"
    # transformers writes a huge number for no limit.
    length = body.get("max_seq_length") or tokenizer.get("model_max_length")
    recipe.engine.usual_length = int(length) if isinstance(length, int | float) and 1 <= length <= INT32_MAX else 0
    return recipe


def _refuse(path: Path, field: str, value: object, reason: str) -> NoReturn:
    raise CheckpointError(f"{path}: `{field}` is {reprlib.repr(value)}, but {reason}")


def _check_encoder(folder: Path, architecture: str, is_embedder: bool) -> None:
    if architecture.endswith(_OTHER_HEADS) and not is_embedder:
        raise CheckpointError(
            f"{folder / 'config.json'}: the model is a {architecture}, but Tailrace gives only one vector or one row "
            "of scores for a text. To embed with it and leave its head out, load it with task='embed' (--task)"
        )
    # The older files do not say which special tokens go around a text, and without those every result is wrong.
    if not (folder / "tokenizer.json").is_file():
        raise CheckpointError(
            f"{folder} has no tokenizer.json, the only vocabulary that Tailrace reads for an encoder. To make one from "
            "vocab.txt or other older files, run transformers' AutoTokenizer.from_pretrained(FOLDER)"
            ".save_pretrained(FOLDER) on a whole copy of the model"
        )


def _torch_class(path: Path, field: str, name: object, known: Mapping[str, _Value]) -> _Value:
    if isinstance(name, str) and name.startswith("torch.") and (last := name.rpartition(".")[2]) in known:
        return known[last]
    raise CheckpointError(f"{path}: `{field}` is {name!r}, but Tailrace has only torch's {', '.join(known)} there")


def _steps_after_body(folder: Path, modules: list[Module]) -> list[Module]:
    if modules and modules[0] != ("Transformer", ""):
        raise CheckpointError(
            f"{folder / MODULES_FILE} starts with {modules[0].kind} in the folder {modules[0].path or '.'!r}, but "
            "Tailrace needs sentence-transformers' own Transformer, with its files at the top"
        )
    return [module for module in modules[1:] if module.kind != "Dropout"]


def _follow(folder: Path, steps: list[Module], recipe: Recipe) -> None:
    for place, (kind, path) in enumerate(steps):
        file = folder / path / "config.json"
        if kind in ("Pooling", "LogitScore", "Dense") and not (path and file.is_file()):
            raise CheckpointError(f"{file} is missing, though {MODULES_FILE} lists its folder. Copy the whole model")
        if place == 0 and kind == "Pooling":
            _add_pooling(file, recipe)
        elif place == 0 and kind == "LogitScore":
            settings = read_object(file, dict.fromkeys(("true_token_id", "false_token_id"), TOKEN_ID))
            if settings.get("true_token_id") is None:
                _refuse(file, "true_token_id", None, "should be a token id")
            tokens = (settings["true_token_id"], settings.get("false_token_id"))
            recipe.engine.scored_tokens = [token for token in tokens if token is not None]
            recipe.gives, recipe.engine.poolings = "scores", [Pooling.last]
        elif place > 0 and kind == "Dense":
            settings = read_object(file, {"use_residual": BOOLEAN, **_ON_THE_VECTOR})
            name = settings.get("activation_function", "torch.nn.Tanh")
            activation = _torch_class(file, "activation_function", name, _ACTIVATIONS)
            recipe.engine.add_dense(file.parent, activation, bool(settings.get("use_residual")))
            if settings.get("module_output_name") == "scores":
                recipe.gives = "scores"
        elif 0 < place == len(steps) - 1 and kind == "Normalize" and recipe.gives == "vectors":
            read_object(file, _ON_THE_VECTOR if path else {})
            recipe.normalizes = True
        else:
            break
    else:
        if steps:
            return
    raise CheckpointError(
        f"{folder / MODULES_FILE} lists {', '.join(step.kind for step in steps) or 'nothing'} after the model, but "
        "Tailrace runs only Pooling or LogitScore, then any Dense layers, and then Normalize"
    )


def _add_pooling(file: Path, recipe: Recipe) -> None:
    settings = read_object(file, _POOLING_RULES | {flag: BOOLEAN for _, flag in _POOLINGS.values()})
    modes = settings.get("pooling_mode") or [mode for mode, (_, flag) in _POOLINGS.items() if settings.get(flag)]
    recipe.engine.poolings = [_POOLINGS[mode][0] for mode in ([modes] if isinstance(modes, str) else modes or ["mean"])]
    recipe.pools_prompt = settings.get("include_prompt") is not False


def _use_own_head(folder: Path, config: dict[str, Any], is_encoder: bool, architecture: str, recipe: Recipe) -> None:
    recipe.gives, recipe.engine.classifies = "scores", True
    recipe.engine.poolings = [Pooling.first if is_encoder else Pooling.last]
    nested = config.get("text_config")
    padding = (nested if isinstance(nested, dict) else config).get("pad_token_id")
    if not is_encoder and architecture.endswith("Classification") and TOKEN_ID.holds(padding):
        recipe.engine.unpooled_token = padding  # type: ignore[assignment]
    recipe.labels = labels if isinstance(labels := config.get("id2label"), dict) else {}
    if config.get("problem_type") == "multi_label_classification":
        recipe.classifies_by = "sigmoid"
    elif config.get("problem_type") == "regression":
        recipe.classifies_by = "none"
    theirs = config.get("sentence_transformers")
    name = theirs.get("activation_fn") if isinstance(theirs, dict) else None
    _set_ranking(folder / "config.json", name or config.get("sbert_ce_default_activation_function"), recipe)


def _set_ranking(file: Path, activation: object, recipe: Recipe) -> None:
    if activation is not None:
        recipe.ranks_by_sigmoid = _torch_class(file, "activation_fn", activation, {"Sigmoid": True, "Identity": False})


def _rerank_by_yes_or_no(config: dict[str, Any], recipe: Recipe) -> None:
    if config.get("model_type") != "qwen3":
        raise InvalidArgumentError(
            "task is 'rerank', but the model has no scoring head and no files of sentence-transformers', and the only "
            "prompt that Tailrace knows is Qwen3-Reranker's; leave task unset"
        )
    recipe.gives, recipe.scored_words, recipe.engine.poolings = "scores", ("yes", "no"), [Pooling.last]
    recipe.templating, recipe.default_prompt = Templating(_QWEN3_RERANKER), _QWEN3_INSTRUCTION


def _read_body_settings(folder: Path, recipe: Recipe) -> dict[str, Any]:
    file = next((folder / name for name in BODY_SETTINGS_FILES if (folder / name).is_file()), folder / "none")
    settings = read_object(file, _BODY_RULES)
    for field in _UNREAD_BODY_FIELDS:
        if (value := settings.get(field)) and value != {"trust_remote_code": True}:
            _refuse(file, field, value, "Tailrace cannot apply that. Remove it if the model does not need it")
    recipe.lowercases = bool(settings.get("do_lower_case"))
    processing = settings.get("processing_kwargs") or {}
    variables = processing.get("chat_template") or {}
    if any(value for kind, value in processing.items() if kind in ("common", "text")) or not _OBJECT.holds(variables):
        _refuse(file, "processing_kwargs", processing, "Tailrace reads only the chat template's variables there")
    if isinstance(message := (settings.get("modality_config") or {}).get("message"), dict):
        recipe.templating = Templating(None, message.get("format") == "structured", variables)
    return settings


def _read_model_settings(folder: Path, recipe: Recipe) -> None:
    file = folder / MODEL_SETTINGS_FILE
    settings = read_object(file, _MODEL_RULES)
    recipe.prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    if (name := settings.get("default_prompt_name")) is not None:
        if name not in recipe.prompts:
            _refuse(file, "default_prompt_name", name, "`prompts` has none of that name")
        recipe.default_prompt = recipe.prompts[name]
    recipe.dimensions = settings.get("truncate_dim")
    if settings.get("model_type") == "CrossEncoder":
        recipe.gives = "scores"
        _set_ranking(file, settings.get("activation_fn"), recipe)
