"""Trains a model to end its sentences soon, by a policy gradient in PyTorch, with rollouts from Tailrace.

It needs torch and transformers. docs/training.md has its results.
"""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM

from tailrace import GenerationConfig, TurbomindEngineConfig, pipeline

# Each is one token of SmolLM2's.
TRAINED_ON = ["river", "dog", "house", "teacher", "road", "garden", "child", "storm"]
TRAINED_ON += ["market", "letter", "king", "train", "door", "forest", "doctor", "song"]
HELD_OUT = ["city", "boat", "farmer", "window", "bird", "school", "night", "bridge"]
REPLY_TOKENS = 6


def roll_out(pipe, subjects, replies_each, chance):
    """The replies to each prompt in turn, and a row of rewards for each prompt: 1 for a reply with a full stop."""
    prompts = [pipe.tokenizer.encode(f"The {subject} was") for subject in subjects]
    # With no filter, the logprobs are those of the policy that the trainer differentiates.
    sampling = {"temperature": 1.0, "top_k": 0, "logprobs": 0, "max_new_tokens": REPLY_TOKENS, "ignore_eos": True}
    configs = [GenerationConfig(n=replies_each, random_seed=chance.getrandbits(32), **sampling) for _ in prompts]
    replies = pipe(prompts, configs)
    return replies, torch.tensor([float("." in reply.text) for reply in replies]).view(len(prompts), replies_each)


def learn(model, optimizer, replies, rewards):
    """One step. Returns how far each token's logprob in the trainer was from Tailrace's."""
    # Every prompt here has the same length, as has every reply, so nothing needs padding.
    ids = torch.tensor([reply.prompt_token_ids + reply.token_ids for reply in replies], device=model.device)
    logits = model(ids[:, :-1], logits_to_keep=REPLY_TOKENS, use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, -REPLY_TOKENS:, None]).squeeze(-1)
    sampled = [list(map(dict.get, reply.logprobs, reply.token_ids)) for reply in replies]
    gaps = logprobs - torch.tensor(sampled, device=model.device)

    # Each reply is judged against the others to its prompt. The ratio corrects for the gap.
    advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1).to(model.device)
    (-(gaps.exp().clamp(max=2) * advantages).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return gaps.detach().abs()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or its folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--prompts", type=int, default=4, help="in each step")
    parser.add_argument("--replies", type=int, default=8, help="to each prompt")
    parser.add_argument("--test-replies", type=int, default=16, help="to each held-out prompt, before and after")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--dtype", default="float16", help="Tailrace's; in bfloat16 its logprobs are further off")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), arguments.learning_rate, fused=True)
    chance = random.Random(arguments.seed)

    config = TurbomindEngineConfig(dtype=arguments.dtype, session_len=64, cache_max_entry_count=256)
    with pipeline(arguments.model, config) as pipe:
        print(f"before: reward {roll_out(pipe, HELD_OUT, arguments.test_replies, chance)[1].mean():.2f}", flush=True)
        for step in range(1, arguments.steps + 1):
            subjects = chance.sample(TRAINED_ON, arguments.prompts)
            replies, rewards = roll_out(pipe, subjects, arguments.replies, chance)
            pipe.sleep()  # The trainer has the GPU to itself.
            gaps = learn(model, optimizer, replies, rewards)
            pipe.update_weights(model.named_parameters())
            pipe.wakeup()
            gap = f"mean {gaps.mean():.4f}, largest {gaps.max():.4f}"
            print(f"step {step}: reward {rewards.mean():.2f}; gap in logprobs: {gap}", flush=True)
        print(f"after: reward {roll_out(pipe, HELD_OUT, arguments.test_replies, chance)[1].mean():.2f}")


if __name__ == "__main__":
    main()
