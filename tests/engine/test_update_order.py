"""A request that was submitted before an update runs on the old weights, however soon the update follows."""

import numpy as np

from support.checkpoints import Recipe, write_checkpoint
from support.matching import open_engine
from support.requests import last_updates, make_request
from support.training import RECIPE, trained_copy


def test_an_update_does_not_overtake_a_request(tmp_path):
    old = write_checkpoint(tmp_path / "old", Recipe(**RECIPE))
    new = trained_copy(old, tmp_path / "new")
    with open_engine(old, "cpu", num_threads=1) as engine:

        def submit():
            return engine.submit([make_request(list(range(5, 45)), max_new_tokens=1, output_logits="generation")])

        expected = np.array(last_updates(engine, submit())[0].logits)
        for _ in range(200):
            ids = submit()
            engine.live_model.update_weights_from(new, True)
            np.testing.assert_array_equal(last_updates(engine, ids)[0].logits, expected)
            engine.live_model.update_weights_from(old, True)
