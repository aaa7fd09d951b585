"""InternLM2-7B's shape in 4 bits, on a GPU with as much free as an L4."""

import random

import pytest

import random_awq
from support.gpus import free_bytes, needs_gpu, only_free
from support.matching import open_engine
from tailrace import GenerationConfig, OutOfMemoryError, TurbomindEngineConfig, pipeline

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive, needs_gpu]


@pytest.fixture(scope="module")
def seven_billion(tmp_path_factory):
    folder = tmp_path_factory.mktemp("7b")
    random_awq.write(folder, "internlm2-7b", "awq")
    return folder


def test_a_long_prompt_among_400_others_and_close_gives_the_memory_back(seven_billion):
    generator = random.Random(0)
    lengths = [generator.randrange(8, 700) for _ in range(400)]
    lengths.insert(200, 30_000)
    prompts = [" ".join(f"w{generator.randrange(3, 90_000)}" for _ in range(length)) for length in lengths]

    def free_after_serving(batch):
        with pipeline(seven_billion, backend_config=TurbomindEngineConfig(device="cuda")) as pipe:
            replies = pipe(prompts[batch], GenerationConfig(max_new_tokens=24, ignore_eos=True), do_preprocess=False)
            assert [(reply.input_token_len, reply.generate_token_len) for reply in replies] == [
                (length, 24) for length in lengths[batch]
            ]
            assert free_bytes() < 6e9
        return free_bytes()

    with only_free(22e9):
        # The driver keeps the kernels' code until the process ends.
        first = free_after_serving(slice(None))
        assert first > 22e9 - 300e6
        assert free_after_serving(slice(20)) >= first - 8e6


def test_the_weights_take_little_more_than_their_files(seven_billion):
    stored = sum(file.stat().st_size for file in seven_billion.glob("*.safetensors"))
    before = free_bytes()
    with open_engine(seven_billion, "cuda", max_batch_size=1, max_prefill_token_num=1, session_len=64) as engine:
        assert stored <= engine.info.weight_bytes <= 1.05 * stored
        taken = before - free_bytes() - engine.info.cache_bytes
        rough_head = 92544 * 4096 * 4.25 / 8
        assert engine.info.weight_bytes <= taken - rough_head <= engine.info.weight_bytes + 200e6


def test_a_gpu_that_is_too_small_is_told_with_the_figures(seven_billion):
    with only_free(4e9), pytest.raises(OutOfMemoryError, match=r"does not fit.* free; the weights take 5\.\d\d GB"):
        pipeline(seven_billion, backend_config=TurbomindEngineConfig(device="cuda"))
