"""Each learned drafter gives its reference's logits and drafts, and changes no output."""

import functools

import pytest

from support.checkpoints import reference_model, write_checkpoint
from support.draft_traces import KL_LIMIT, accepted_counts, assert_match, compare, replay
from support.drafter_checkpoints import DRAFTERS, TARGET, write_drafter
from support.drafter_references import reference_drafter
from support.matching import open_engine, random_prompts
from support.requests import make_request, run

MARKOV_CANDIDATES = 64
PAGE = 64
# Between them, these have every kind of row, mask and head.
KINDS = ["eagle", "eagle3", "dflash-sliding", "dspark", "dflash2"]


class Models:
    """Makes each checkpoint, reference and text once."""

    def __init__(self, root):
        self.target = write_checkpoint(root / "target", TARGET)
        self.model = reference_model(TARGET)
        self.folder = functools.cache(lambda name: write_drafter(root / name, DRAFTERS[name]))
        self.reference = functools.cache(self.new_reference)
        self.text = functools.cache(self._text)

    def new_reference(self, name):
        return reference_drafter(self.folder(name), DRAFTERS[name].method, self.model, MARKOV_CANDIDATES)

    def _text(self, name, prompt_length, count=None):
        """A prompt, and a reply whose rounds accept none of the reference's drafts, then all, one, two and none."""
        count = count or DRAFTERS[name].drafts
        [tokens] = random_prompts([prompt_length + 1], TARGET.vocabulary)
        for accepted in (0, count, 1, 2, 0):
            drafts = self.reference(name).propose(tokens, count).drafts
            tokens = [*tokens, *drafts[:accepted], (drafts[accepted % count] + 1) % TARGET.vocabulary]
        return tokens[:prompt_length], tokens[prompt_length:]

    def engine(self, name, device, **settings):
        drafter = DRAFTERS[name]
        defaults = {
            "speculative_method": drafter.method,
            "speculative_model": str(self.folder(name)),
            "num_speculative_tokens": drafter.drafts,
            "round_drafter": False,
            "fixed_drafts": True,
            "lookup_overrules": False,
            "num_threads": 1,
        }
        return open_engine(self.target, device, **defaults | settings)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("drafters"))


@pytest.mark.parametrize("name", DRAFTERS)
def test_logits_and_drafts_are_the_references(models, device, name):
    """The first sequence's accepted drafts lie across a page's edge."""
    with models.engine(name, device) as engine:
        traces = replay(engine, models.text(name, PAGE - 3), models.text(name, 1))
        stats = engine.stats()
    assert_match(models.reference(name), traces)
    counts = [count for trace in traces for count in accepted_counts(*trace)]
    assert {0, 1, DRAFTERS[name].drafts} <= set(counts)
    # A reply's first and last steps may or may not verify drafts.
    assert abs(stats.draft_rounds - len(counts)) <= len(traces)
    assert stats.accepted_drafts == sum(stats.accepted_by_position) >= sum(counts)
    assert stats.accepted_drafts < stats.draft_tokens <= stats.draft_rounds * DRAFTERS[name].drafts


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 4, 6]}),
        ("eagle3-speculators", {"norm_before_residual": False}),
        ("eagle3.1", {"norm_output": False}),
        ("dflash", {"target_layer_ids": [1, 3, 5]}),
        ("dflash", {"is_causal": True}),
        ("dflash-sliding", {"is_causal": False}),
        ("dflash-sliding", {"sliding_window": DRAFTERS["dflash-sliding"].window + 1}),
        ("dspark", {"sample_from_anchor": False}),
        ("dspark", {"markov_rank": 0}),
        ("dflash2", {"selector_top_k": 0}),
    ],
    ids=str,
)
def test_a_mistake_would_break_the_match(models, name, mistake):
    with models.engine(name, "cpu") as engine:
        traces = replay(engine, models.text(name, PAGE - 3))
    reference = models.new_reference(name)
    reference.fields |= mistake
    with pytest.raises(AssertionError, match=r"mean KL|wrong drafts"):
        assert_match(reference, traces)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("settings", [{"max_prefill_token_num": 23}, {"devices": [0, 0]}], ids=["chunked", "tp2"])
def test_chunks_and_ranks_change_nothing(models, device, name, settings):
    """The short sequence drafts while the others are still in their prompts."""
    [long] = random_prompts([2 * PAGE + 9], TARGET.vocabulary)
    with models.engine(name, device, **settings) as engine:
        traces = replay(engine, models.text(name, 1), models.text(name, PAGE - 3), (long[:-4], long[-4:]))
    assert_match(models.reference(name), traces)
    assert max(accepted_counts(*traces[1])) > 0


@pytest.mark.parametrize("name", KINDS)
def test_cached_pages_serve_the_drafter(models, device, name):
    """Accepted drafts fill the first page. EAGLE's last row in it also depends on the token after the page."""
    prompt, reply = models.text(name, PAGE - 3)
    page, others = (prompt + reply)[:PAGE], random_prompts([8], TARGET.vocabulary)[0]
    continued, branched = (prompt + reply, others), (page + others[:2], others[2:])
    with models.engine(name, device, enable_prefix_caching=True) as engine:
        replay(engine, (prompt, reply))
        traces = [replay(engine, text)[0] for text in (continued, branched, branched, (page, others), continued)]
    assert_match(models.reference(name), traces)
    assert [update.cached_tokens > 0 for _, update in (traces[0], traces[2], traces[4])] == [True] * 3


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_preempted_sequence_drafts_as_before(models, device, name):
    texts = [(text[:PAGE], text[PAGE:]) for text in random_prompts([2 * PAGE + 6] * 2, TARGET.vocabulary)]
    with models.engine(name, device, session_len=3 * PAGE, cache_max_entry_count=4) as engine:
        traces = replay(engine, *texts)
        assert engine.stats().preemptions > 0
    assert_match(models.reference(name), traces)


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("eagle3", {"num_speculative_tokens": 1}, 1),
        ("eagle", {"num_speculative_tokens": 6}, 6),
        ("dflash2", {"num_speculative_tokens": 0, "dflash_block_size": 5}, 4),
        ("dflash", {"num_speculative_tokens": 3}, 3),
        ("dspark", {"num_speculative_tokens": 3}, 3),
    ],
    ids=str,
)
def test_the_number_of_drafts_can_be_chosen(models, device, name, settings, count):
    """A block's rows see each other, so a shorter block is not the start of a longer one."""
    with models.engine(name, device, **settings) as engine:
        traces = replay(engine, models.text(name, 9, count))
    assert {len(drafts) for _, drafts in traces[0][1].proposals} == {count}
    assert_match(models.reference(name), traces)


def replies(engine):
    prompts = random_prompts([PAGE - 6, 5], TARGET.vocabulary)
    requests = [
        make_request(prompt, max_new_tokens=16, temperature=temperature, seed=7)
        for prompt in prompts
        for temperature in (0.0, 1.0)
    ]
    return [update.token_ids for update in run(engine, *requests)]


def test_the_output_is_that_of_plain_decoding(models, device):
    with open_engine(models.target, device, speculative_method="none", batch_invariant=True) as engine:
        expected = replies(engine)
        assert engine.stats().draft_tokens == 0
    for name in KINDS:
        with models.engine(name, device, batch_invariant=True, round_drafter=True) as engine:
            assert replies(engine) == expected, name
            assert engine.stats().draft_tokens > 0


@pytest.mark.parametrize("name", KINDS)
def test_rounding_to_4_bits_keeps_the_logits_near(models, device, name):
    with models.engine(name, device, round_drafter=True) as engine:
        [trace] = replay(engine, models.text(name, PAGE - 3))
    divergences, _ = compare(models.reference(name), *trace)
    assert 10 * KL_LIMIT < divergences.mean() < 1
