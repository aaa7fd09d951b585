"""Text that a model samples itself, which calibrates as well as a data set does."""

import random

from tailrace._loading.progress import Progress
from tailrace._runtime.runner import Runner
from tailrace.lite._running import raw_outputs, request_for

# Every fourth sample is a chat. Text to compare on takes its questions from the second list alone.
_QUESTIONS = {
    "calibration": (
        "Why is the sky blue? Explain it in detail.",
        "Write a Python function that merges two sorted lists, with tests.",
        "请详细介绍一下长江。",
        "A train covers 180 km in 2.5 hours. How long does it need for 432 km? Show each step.",
        "Write a short story about a lighthouse keeper.",
        "Plan three days in Lisbon for a family.",
        "What caused the First World War?",
        "Écris une lettre pour remercier un voisin.",
        "Describe a busy market, as if looking at a photograph of it.",
        "Give me a JSON record for a library book, and explain each field.",
        "How do vaccines work?",
        "写一首关于秋天的诗，并解释它的意思。",
        "Compare renting a home with buying one, in a table.",
        "How do I bake sourdough bread?",
        "My laptop will not join the wireless network. What should I try?",
        "Prove that the square root of 2 is irrational.",
    ),
    "comparison": (
        "How does a refrigerator keep food cold?",
        "Write a C function that reverses a linked list, and explain it.",
        "怎样才能睡得更好？",
        "Draft a speech for a colleague's retirement.",
    ),
}


def sample_text(runner: Runner, purpose: str, count: int, length: int) -> list[list[int]]:
    """The two purposes share no question and no seed."""
    chance = random.Random(purpose)
    vocabulary, questions = runner.vocabulary, _QUESTIONS[purpose]
    chats = runner.encoder.encode(list(questions), templated=True, variables={})
    words = sorted(set(range(min(vocabulary.codec.size, runner.info.vocab_size))) - {*vocabulary.control_ids.values()})
    samples = []
    for index in range(count):
        chat = chats[index // 4 % len(chats)]
        if index % 4 == 3 and isinstance(chat, list) and 0 < len(chat) <= length * 3 // 4:
            samples.append(list(chat))
        else:
            # A first word by chance spreads the text over the subjects and languages that the vocabulary was made for.
            samples.append(vocabulary.opened([chance.choice(words)])[-length:])

    requests = [
        request_for(
            sample, max_new_tokens=length - len(sample), temperature=1.0, seed=chance.getrandbits(63), stream=True
        )
        for sample in samples
    ]
    done = sum(map(len, samples))
    with Progress(f"sampling {purpose} text", count * length, "tokens") as progress:
        progress.skip_to(done)
        for output in raw_outputs(runner, requests):
            samples[output.index] += output.token_ids
            done += len(output.token_ids)
            progress.update(done)
    return samples
