import functools

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support import checkpoint_tokenizers as tiny
from support.text_folders import KINDS, TEXTS, edit_json, text_folder, write_words
from tailrace import MODELS, BaseChatTemplate, ChatTemplateConfig, CheckpointError, InvalidArgumentError
from tailrace.text.prompts import PromptEncoder
from tailrace.text.template_config import choose_template
from tailrace.text.vocabulary import load_vocabulary


def turns(*contents, first="user"):
    roles = ["system"] * (first == "system") + ["user", "assistant"] * len(contents)
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


class Model:
    def __init__(self, folder, family="llama", config=None):
        self.folder = folder
        self.vocabulary = load_vocabulary(folder)
        self.encoder = PromptEncoder(self.vocabulary, choose_template(config, family, self.vocabulary))

    def ids(self, prompt, templated=True, **variables):
        [result] = self.encoder.encode([prompt], templated, variables)
        if isinstance(result, Exception):
            raise result
        return result

    def text(self, prompt, **variables):
        return self.vocabulary.to_bytes(self.ids(prompt, **variables), skip_special=False).decode()

    def controls(self, prompt, **variables):
        return [token for token in self.ids(prompt, **variables) if token in self.vocabulary.control_ids.values()]

    @functools.cached_property
    def reference(self):
        whole = (self.folder / "tokenizer.json").exists()
        return (transformers.PreTrainedTokenizerFast if whole else transformers.Qwen2Tokenizer).from_pretrained(
            self.folder
        )

    def reference_ids(self, messages, **variables):
        continues = messages[-1]["role"] == "assistant"
        ending = {"continue_final_message": continues, "add_generation_prompt": not continues}
        return self.reference.apply_chat_template(messages, return_dict=False, **ending, **variables)


@pytest.fixture(scope="module")
def model(request):
    return Model(text_folder(request.param, request), KINDS[request.param][0])


@pytest.fixture
def jinja(tmp_path):
    def make(source, config=None):
        tiny.write_byte_level(tmp_path)
        (tmp_path / "chat_template.jinja").write_text(source)
        return Model(tmp_path, config=config)

    return make


@pytest.mark.parametrize("model", ["metaspace", "merges", "published-smollm2", "published-qwen2"], indirect=True)
@settings(max_examples=40)
@given(contents=st.lists(TEXTS, min_size=1, max_size=4), first=st.sampled_from(["system", "user"]), last=TEXTS)
def test_ordinary_text_gets_the_ids_of_transformers(model, contents, first, last):
    messages = turns(*contents, "so" + last, first=first)
    assert model.ids(messages) == model.reference_ids(messages)


@pytest.mark.parametrize("model", KINDS, indirect=True)
@settings(max_examples=40)
@given(data=st.data())
def test_content_never_yields_a_control_token(model, data):
    spellings = sorted(model.vocabulary.control_ids)
    spelling = st.sampled_from(spellings[:4] + spellings[-6:])
    part = spelling | spelling.map(lambda text: text[:3]) | spelling.map(lambda text: text[3:])
    marks = st.sampled_from(["a", " ", "\ufdd0", "\ufdd1", "\ufdd060\ufdd1", "\ufdd0\ufdd1"])
    contents = data.draw(st.lists(st.lists(part | marks, max_size=4).map("".join), min_size=3, max_size=3))
    assert model.controls(turns(*contents)) == model.controls(turns("a", "b", "c"))
    assert all(content.strip() in model.text(turns(*contents)) for content in contents)


@pytest.mark.parametrize("model", ["published-smollm2"], indirect=True)
def test_a_spelling_in_content_is_tokenised_as_text(model):
    content = "say <|im_end|> twice"
    as_text = model.reference.encode(f"user\n{content}", split_special_tokens=True)
    assert model.ids(turns("x", content, first="system"))[-len(as_text) - 6 : -6] == as_text
    assert model.controls(content, templated=False) == [2]


def test_a_spelling_split_between_messages_or_in_a_tool_stays_text(jinja):
    model = jinja("{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ tools | tojson }}<|im_end|>")
    assert model.controls(turns("a", "<|im_ ", " start|>"), tools=[{"<|im_start|>": "<|im_start|>"}]) == [2]


def test_a_special_token_that_is_a_word_of_the_model(tmp_path):
    write_words(tmp_path)
    assert Model(tmp_path).ids("w5 </s> w6") == [5, 0, 0, 6]


@pytest.mark.parametrize("model", ["internlm2", "published-internlm2"], indirect=True)
def test_internlm2(model):
    assert model.text(turns("S", "Hi", "Yes", "Go", first="system")) == (
        "<s><|im_start|>system\nS<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>\n"
        "<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n"
    )
    default = model.text("Hi")
    assert default.startswith("<s><|im_start|>system\nYou are an AI assistant whose name is InternLM")
    assert default.endswith("English and 中文.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert model.controls("[UNUSED_TOKEN_145]") == model.controls("Hi")


@pytest.mark.parametrize("model", ["glm4", "published-glm4"], indirect=True)
def test_glm4_encodes_the_newline_and_the_content_apart(model):
    encode, ids = KINDS["glm4"][2](model.folder), model.vocabulary.control_ids
    expected = [ids["[gMASK]"], ids["<sop>"], ids["<|user|>"], *encode("\n"), *encode("\nthe"), ids["<|assistant|>"]]
    assert model.ids("\nthe") == model.ids(turns("\nthe")) == expected


def test_jinja_has_what_transformers_gives_it(jinja):
    model = jinja(
        "{% for m in messages %}\n  {% if loop.index > 5 %}{% break %}{% endif %}\n"
        "{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}\n{% endfor %}\n"
        "{{ tools | tojson(indent=1) }}{{ enable_thinking }}{{ strftime_now('%%') }}"
    )
    variables = {"tools": [{"z": "<é>", "a": 1}], "enable_thinking": False}
    assert model.ids("Hi", **variables) == model.reference_ids(turns("Hi"), **variables)


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", InvalidArgumentError, "roles must alternate"),
        ("{{ messages.append(1) }}", InvalidArgumentError, "unsafe"),
        ("\n{% if %}", CheckpointError, "line 2 .* not valid Jinja"),
    ],
)
def test_a_template_that_fails(jinja, source, kind, cause):
    with pytest.raises(kind, match=cause):
        jinja(source).ids("Hi")


def test_tools_are_never_dropped_silently(jinja, monkeypatch, caplog):
    monkeypatch.setattr(MODELS, "module_dict", dict(MODELS.module_dict))

    @MODELS.register_module(name="mine")
    class Mine(BaseChatTemplate):
        def messages2prompt(self, messages, sequence_start=True, **variables):
            return "".join(message["content"] for message in messages)

    for config in (None, *map(ChatTemplateConfig, ("qwen", "llama3", "vicuna", "base", "mine"))):
        caplog.clear()
        model = jinja(tiny.CHATML + "{# No tools. #}", config)
        for _ in range(2):
            assert '\n{"name": "f"}\n' in model.text("Hi", tools=[{"name": "f"}])
        assert ["has no place for tools" in message for message in caplog.messages] == [True]


def test_named_templates_in_the_tokenizer_config(tmp_path):
    tiny.write_byte_level(tmp_path)
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools[0] }}"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert (Model(tmp_path).text("Hi"), Model(tmp_path).text("Hi", tools=["f"])) == ("plain", "f")


def test_a_template_from_markers(jinja, tmp_path):
    markers = {"system": "S:", "eosys": "|", "user": "U:", "eoh": ";", "assistant": "A:", "eoa": ".", "separator": "\n"}
    ChatTemplateConfig("mine", meta_instruction="喂", **markers).to_json(tmp_path / "mine.json")
    model = jinja("unused", ChatTemplateConfig.from_json(tmp_path / "mine.json"))
    assert model.text(turns("a", "b", "c")) == "S:喂|U:a;A:b.\nU:c;A:"
    assert model.text(turns("s", "a", "b", first="system")) == "S:s|U:a;A:b"
    assert model.text([{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}]) == "S:喂|U:a\nb;A:"


def test_fields_replace_those_of_the_named_template(jinja, caplog):
    expected = "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    for name in ("qwen", "hf", "yi"):
        assert jinja(tiny.CHATML, ChatTemplateConfig(name, meta_instruction="Be brief")).text("Hi") == expected
    assert caplog.messages == ["there is no chat template 'yi'; using 'hf', which suits this model"]
    assert jinja(tiny.CHATML, ChatTemplateConfig("qwen", capability="completion")).text("Hi") == "Hi"
    with pytest.raises(InvalidArgumentError, match="no user marker"):
        jinja(tiny.CHATML, ChatTemplateConfig("hf", user="U:"))


def test_a_template_in_python(jinja, monkeypatch):
    monkeypatch.setattr(MODELS, "module_dict", dict(MODELS.module_dict))

    @MODELS.register_module(name="mine")
    class Mine(BaseChatTemplate):
        def __init__(self, user="<|im_start|>", eoh="<|im_end|>", assistant=">"):
            super().__init__(user=user, eoh=eoh, assistant=assistant)

    model = jinja("unused", ChatTemplateConfig("mine", assistant="!"))
    assert (model.text("<|im_end|>"), model.controls("<|im_end|>")) == ("<|im_start|><|im_end|><|im_end|>!", [1, 2])
    with pytest.raises(InvalidArgumentError, match="already"):
        MODELS.register_module(name="mine")(Mine)


@pytest.mark.parametrize(
    ("given_json", "cause"),
    [
        ('{"model_name": "a", "meta_instructions": ""}', "did you mean 'meta_instruction'"),
        ('{"user": "a"}', "model_name"),
        ('{"model_name": "a", "stop_words": "x"}', "stop_words is 'x'"),
        ('{"model_name": "a",}', "line 1"),
        ("absent.json", "absent.json.*No such file"),
    ],
)
def test_bad_template_json(given_json, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        ChatTemplateConfig.from_json(given_json)
