"""The real SmolVLM-256M-Instruct on real photographs, against transformers."""

import functools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

# The name in `transformers` itself asks for torchvision, which this class does not use.
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from support.images import blotches, encode, image_part, open_pipeline, photograph, user
from support.matching import DECODE_STEPS, Run, assert_match, kl_limit
from tailrace import GenerationConfig
from tailrace.text.content import ImagePart

SUBJECTS = {"chelsea.png": "cat", "coffee.png": "cup", "motorcycle_left.png": "motorcycle"}


@pytest.fixture(scope="module")
def processor(smolvlm):
    images = Idefics3ImageProcessorPil.from_pretrained(smolvlm)
    words = transformers.AutoTokenizer.from_pretrained(smolvlm)
    return transformers.Idefics3Processor(images, words, image_seq_len=64, chat_template=words.chat_template)


@pytest.fixture(scope="module")
def pipe(smolvlm):
    with open_pipeline(smolvlm) as pipe:
        yield pipe


def processed(processor, conversation, images, **options):
    text = processor.apply_chat_template(conversation, add_generation_prompt=True)
    return processor(text=text, images=[images], return_tensors="pt", **options)


def test_it_describes_photographs(smolvlm, device):
    """A CPU sees each as one tile, as all 13 would take it half a minute."""
    options = {"max_dynamic_patch": 1} if device == "cpu" else {}
    prompts = [
        [user("Describe this image in one sentence.", image_part(photograph(name), **options))] for name in SUBJECTS
    ]
    with open_pipeline(smolvlm, device) as pipe:
        responses = pipe(prompts, GenerationConfig(max_new_tokens=30))
    for subject, response in zip(SUBJECTS.values(), responses, strict=True):
        assert [word for word in SUBJECTS.values() if word in response.text.lower()] == [subject], response.text
        assert not response.text.startswith(" ")


def test_token_ids_are_the_processors(pipe, processor):
    images = [photograph("chelsea.png"), blotches(0, (100, 350)), blotches(1, (3000, 1))]
    reply = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}

    def conversation(first, second, third):
        return [user(first, "What is it?"), reply, user("And ", second, " or ", third, "?")]

    expected = processed(processor, conversation(*[{"type": "image"}] * 3), images).input_ids[0]
    ids = encode(pipe, conversation(*map(image_part, images)))
    assert [token or processor.image_token_id for token in ids] == expected.tolist()
    assert encode(pipe, "Hello") == processor.tokenizer.encode("<|im_start|>User: Hello<end_of_utterance>\nAssistant:")


@settings(max_examples=6)
@given(st.tuples(st.integers(1, 2500), st.integers(1, 700)), st.booleans())
def test_pixels_are_the_processors(pipe, processor, size, upright):
    image = blotches(0, size[::-1] if upright else size)
    layout = pipe._runner.encoder._images.tiling.lay_out(image, ImagePart(image), False)
    tiles = np.stack([piece for piece in layout if not isinstance(piece, str)]).transpose(0, 3, 1, 2)
    expected = processor.image_processor([image], do_rescale=False, do_normalize=False, do_pad=False).pixel_values[0]
    np.testing.assert_array_equal(tiles, expected)


def test_a_continued_reply_keeps_its_space(pipe):
    turns = [user("What is the capital of France?"), {"role": "assistant", "content": "The capital of France is"}]
    assert pipe(turns, GenerationConfig(max_new_tokens=1)).text == " Paris"


@pytest.fixture(scope="module")
def reference_and_ids(smolvlm, processor):
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(smolvlm, dtype=torch.float32)
    inputs = processed(processor, [user({"type": "image"}, "Describe it.")], [wide_cat()], size={"longest_edge": 1024})
    reference = functools.partial(model, pixel_values=inputs.pixel_values)
    reference.config = model.config.text_config
    return reference, inputs.input_ids[0].tolist()


def wide_cat():
    return photograph("chelsea.png").crop((0, 50, 451, 250))


def test_logits_match(smolvlm, reference_and_ids, device):
    reference, ids = reference_and_ids
    prompt = [user(image_part(wide_cat(), max_dynamic_patch=2), "Describe it.")]
    config = GenerationConfig(max_new_tokens=DECODE_STEPS + 1, ignore_eos=True, output_logits="all")
    with open_pipeline(smolvlm, device) as pipe:
        response = pipe(prompt, config)
        limit = kl_limit(pipe._runner.engine, device)
    assert_match(reference, [Run(len(ids), ids + response.token_ids[:-1], response.logits.numpy())], limit)
