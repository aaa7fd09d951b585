"""Replays texts through an engine that drafts, and compares its drafts with a reference's."""

import itertools

import numpy as np
import torch

from support.matching import MEAN_KL_LIMITS, WORST_ROW_FACTOR
from support.requests import make_request, run

KL_LIMIT = MEAN_KL_LIMITS["float16"]
MOST_ROWS = 16


def replay(engine, *texts):
    """Runs the texts together. Returns each one's tokens and last update.

    A stop ends each, because a GPU plans a step ahead, and so would verify fewer drafts near a limit.
    """
    requests, traces = [], []
    stops = [min(set(range(len(reply) + 1)) - set(reply)) for _, reply in texts]
    for (prompt, reply), stop in zip(texts, stops, strict=True):
        script = reply + [stop] * 2 * MOST_ROWS
        settings = {"max_new_tokens": len(script), "stop_token_ids": [stop], "trace_drafts": True}
        requests.append(make_request(prompt, replayed_tokens=script, **settings))
    for (prompt, reply), stop, update in zip(texts, stops, run(engine, *requests), strict=True):
        assert (update.token_ids[: len(reply)], update.finish_reason) == (reply, "stop"), update.error_message
        traces.append((prompt + reply + [stop] * MOST_ROWS, update))
    return traces


def compare(reference, tokens, update):
    """For each draft, KL(reference || engine) of its row, and how far its score is below the reference's best."""
    assert update.proposals
    streams = reference.streams(tokens)
    expected = [reference.propose(tokens[:length], len(ours), ours, streams) for length, ours in update.proposals]
    logits = torch.cat([proposal.logits for proposal in expected]).double().log_softmax(1)
    scores = torch.cat([proposal.scores for proposal in expected])
    found = torch.from_numpy(np.array(update.draft_logits)).double().log_softmax(1)
    assert found.shape == logits.shape
    drafts = torch.tensor([draft for _, ours in update.proposals for draft in ours])
    drafted = scores.masked_fill(reference.head_tokens != drafts[:, None], -torch.inf)
    return (logits.exp() * (logits - found)).sum(1), scores.amax(1) - drafted.amax(1)


def assert_match(reference, traces):
    """A sequence has too few rows for a steady mean of its own."""
    compared = [compare(reference, *trace) for trace in traces]
    mean = torch.cat([divergences for divergences, _ in compared]).mean()
    assert mean < KL_LIMIT, f"mean KL {mean:.2e}; by sequence {[float(rows.mean()) for rows, _ in compared]}"
    for (tokens, update), (divergences, shortfalls) in zip(traces, compared, strict=True):
        where = f"{len(tokens)} tokens, drafts after {[length for length, _ in update.proposals]}"
        assert divergences.max() < WORST_ROW_FACTOR * KL_LIMIT, f"{where}: worst at row {divergences.argmax()}"
        # Rounding can swap the two best tokens, and now and then the last candidate with the next.
        assert (shortfalls > 0.2).sum() <= 1, f"{where}: wrong drafts in rows {(shortfalls > 0.2).nonzero().tolist()}"


def accepted_counts(tokens, update):
    """For each round. The next must start just after its accepted drafts and the target's own token."""
    counts = []
    for (length, drafts), (next_length, _) in itertools.pairwise(update.proposals):
        counts.append(sum(drafts[:end] == tokens[length : length + end] for end in range(1, len(drafts) + 1)))
        assert next_length == length + counts[-1] + 1
    return counts
