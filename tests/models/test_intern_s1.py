"""Intern-S1 gives the logits of transformers' InternVL, and its tokenizer changes vocabulary as its authors' does."""

import functools
import io
import json
import shutil

import pytest
import sentencepiece
import torch
import transformers

from support.checkpoints import Recipe
from support.expert_checkpoints import routed_model
from support.images import blotches, encode, open_pipeline
from support.matching import MEAN_KL_LIMITS, assert_match
from support.quantizing import quantized
from support.saved_models import sharp_model
from support.saved_vision_models import ShownImages, internvl_model, internvl_processor, run_with, write_internvl
from support.text_folders import edit_json, write_qwen2_merges
from support.vision_checkpoints import INTERNVL_TOKENS, VisionRecipe
from tailrace import CheckpointError, Tokenizer
from tailrace.text.smiles import molecules

DECODER = Recipe("qwen2", hidden_size=320)
# Every expert is chosen, since rounding would turn an image row's near tie into another choice.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96, "norm_topk_prob": True}
RELEASES = {
    "mini": (VisionRecipe("300m", DECODER), functools.partial(sharp_model, "qwen3")),
    "large": (
        VisionRecipe("6b", DECODER, hidden_size=256, layers=2),
        functools.partial(routed_model, "qwen3_moe", **EXPERTS),
    ),
}
BENZALDEHYDE, NAME, PROTEIN = "C1=CC=C(C=C1)C=O", "2-methylpropane", "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ"
NOTATIONS = {
    "SMILES": (BENZALDEHYDE, ["SMILES", "SELFIES"]),
    "IUPAC": (NAME, ["IUPAC"]),
    "FASTA": (PROTEIN, ["FASTA"]),
}


class Files:
    """A tokenizer in the published files, and the ids that each of its vocabularies gives a text."""

    def __init__(self, folder):
        self.folder, self.models, self.tags = folder, {}, {}
        write_qwen2_merges(folder)
        self._words = transformers.Qwen2Tokenizer.from_pretrained(folder)
        size = len(json.loads((folder / "vocab.json").read_text())) + 26
        for name, (sample, tags) in NOTATIONS.items():
            proto = io.BytesIO()
            settings = {"vocab_size": 26, "hard_vocab_limit": False, "add_dummy_prefix": False, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([sample] * 3), model_writer=proto, model_type="bpe", num_threads=1, **settings
            )
            (folder / f"tokenizer_{name}.model").write_bytes(proto.getvalue())
            model = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
            self.models[name] = model, size
            size += len(model)
            for tag in (f"<{slash}{tag}>" for tag in tags for slash in ("", "/")):
                self.tags[tag], size = size, size + 1
        self.tags |= {text: size + place for place, text in enumerate(INTERNVL_TOKENS)}
        added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
        added |= {str(token_id): {"content": text, "special": True} for text, token_id in self.tags.items()}
        edit_json(folder / "tokenizer_config.json", tokenizer_class="InternS1Tokenizer", added_tokens_decoder=added)

    def ids(self, vocabulary, text):
        if vocabulary == "tag":
            return [self.tags[text]]
        if vocabulary == "words":
            return self._words.encode(text)
        model, first = self.models[vocabulary]
        return [first + piece for piece in model.encode(text)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory, files):
    @functools.cache
    def model_and_folder(name):
        recipe, decoder = RELEASES[name]
        model = internvl_model(recipe, decoder(torch.float16))
        folder = write_internvl(tmp_path_factory.mktemp(name), recipe, model, published=False)
        (folder / "tokenizer.json").unlink()
        shutil.copytree(files.folder, folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"]["model_type"] = "interns1_vision"
        config |= {"model_type": "interns1", "architectures": ["InternS1ForConditionalGeneration"]}
        del config["tie_word_embeddings"]
        (folder / "config.json").write_text(json.dumps(config))
        return model, folder

    return model_and_folder


@pytest.mark.parametrize(("name", "tp"), [("mini", 1), ("large", 2)])
def test_matches_transformers_after_images(name, tp, device, saved):
    model, folder = saved(name)
    images = [blotches(0), blotches(1, (90, 260))]
    inputs = internvl_processor(RELEASES[name][0])(images, crop_to_patches=True, max_patches=6, return_tensors="pt")
    with open_pipeline(folder, device, tp=tp, devices=[0] * tp) as pipe:
        assert pipe._runner.info.family == "interns1"
        assert_match(ShownImages(model, inputs), [run_with(pipe, images)], MEAN_KL_LIMITS["float16"])


def test_the_quantisers_result_has_the_whole_tokenizer(saved, tmp_path):
    result = quantized(saved("mini")[1], tmp_path / "awq", w_group_size=32, calib_samples=2).folder
    assert Tokenizer(result).encode(PROTEIN) == Tokenizer(saved("mini")[1]).encode(PROTEIN)
    config = json.loads((result / "config.json").read_text())
    assert "vision_tower" in config["quantization_config"]["modules_to_not_convert"]


def tagged(tag, *parts):
    return [("tag", f"<{tag}>"), *parts, ("tag", f"</{tag}>")]


@pytest.mark.parametrize(
    "parts",
    [
        [("words", "A river runs 1234 miles, or (1+2)*3/4-5.")],
        [("words", "Describe "), *tagged("SMILES", ("SMILES", "C=O")), ("words", " and C=O")],
        tagged("SELFIES", ("SMILES", "C=O")),
        tagged("IUPAC", ("IUPAC", NAME), *tagged("FASTA", ("FASTA", "MKT")), ("IUPAC", NAME)),
        tagged("SMILES", ("SMILES", "C="), ("words", "\u4e2d"), ("SMILES", "O")),
        [("tag", "</FASTA>"), ("words", "Is "), ("SMILES", BENZALDEHYDE), ("words", " in "), ("FASTA", PROTEIN)],
        [("words", f"Is {PROTEIN[:26]} short?")],
        [("words", "<MOLFORMULA>"), ("words", BENZALDEHYDE), ("words", "</MOLFORMULA>"), ("FASTA", PROTEIN)],
    ],
    ids=["plain", "tagged", "selfies", "nested", "unknown-piece", "detected", "short-run", "formula"],
)
def test_each_part_of_a_text_takes_its_vocabulary(parts, files):
    tokenizer, text = Tokenizer(files.folder), "".join(text for _, text in parts)
    ids = tokenizer.encode(text)
    assert ids == [token for part in parts for token in files.ids(*part)]
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("text", "is_molecule"),
    [
        ("CC(=O)Oc1ccccc1C(=O)O", True),
        ("C[C@@H](N)C(=O)OCl", True),
        ("C%10CCCCCCC%10", True),
        ("c1ccccc1cc", True),
        ("CC(=O)OCC", False),
        ("xCC(=O)OCCCC", False),
        ("C1CCCCCCCCC", False),
        ("CCCC)CCCC(C", False),
        ("CCCC==CCCCC", False),
        ("-CCCCCCCCCC", False),
        ("CCCCCHCCCCC", False),
        ("cocoonspoons", False),
        ("C(=O)(=O)(=1)1", False),
        ("CCCCC[note]CCCCC", False),
        ("CCCCC[C(]CCCCC", False),
    ],
)
def test_what_counts_as_a_molecule(text, is_molecule):
    assert [found[0] for found in molecules(f"Is {text}.")] == [text] * is_molecule


def test_a_message_may_hold_the_tags_but_no_control_token(saved, files):
    with open_pipeline(saved("mini")[1], language_model_only=True) as pipe:
        ids = encode(pipe, "<SMILES>C=O</SMILES><img>")
    expected = [token for part in tagged("SMILES", ("SMILES", "C=O")) for token in files.ids(*part)]
    assert ids[ids.index(expected[0]) :][: len(expected)] == expected
    assert files.tags["<img>"] not in ids


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (None, r"lacks tokenizer_FASTA\.model"),
        ({"added_tokens_decoder": {"500": {"content": "<SMILES>"}}}, "gives <SMILES> the id 500"),
        ({"added_tokens_decoder": {"350": {"content": "<img>"}}}, "gives <img> the id 350"),
        ({"extra_special_tokens": {"video_token": "<video>"}}, "names <video>, but gives it no id"),
    ],
)
def test_a_tokenizer_that_we_cannot_reproduce_is_refused(fields, message, files, tmp_path):
    shutil.copytree(files.folder, tmp_path, dirs_exist_ok=True)
    if fields:
        edit_json(tmp_path / "tokenizer_config.json", **fields)
    else:
        (tmp_path / "tokenizer_FASTA.model").unlink()
    with pytest.raises(CheckpointError, match=message):
        Tokenizer(tmp_path)
