"""What both sides agree on: the size of the policy, its task, and the form of its samples."""

from dataclasses import dataclass

import torch

MODEL = "policy"
TRAINER_RANKS, WORKER_RANKS = 2, 2

# A very small Llama.
VOCAB, HIDDEN, INTERMEDIATE, LAYERS = 16, 64, 128, 2
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 16
ROPE_THETA, NORM_EPSILON = 10_000.0, 1e-6

# Every token of the vocabulary is a prompt, and each worker answers it this many times.
GROUP_SIZE = 16
ANSWER_LENGTH = 4


@dataclass
class Samples:
    tokens: torch.Tensor  # (prompts, GROUP_SIZE, 1 + ANSWER_LENGTH), with the prompt first
    log_probs: torch.Tensor  # (prompts, GROUP_SIZE, ANSWER_LENGTH), as the worker computed them
    fetched: torch.Tensor  # The bytes that the worker's pull took, as a share of its weights


def reward(tokens: torch.Tensor) -> torch.Tensor:
    """The task is to count: the share of an answer's tokens that are one more than the last."""
    return (tokens[..., 1:] == (tokens[..., :-1] + 1) % VOCAB).float().mean(-1)
