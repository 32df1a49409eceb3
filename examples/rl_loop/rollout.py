"""One rank of a rollout worker: it pulls each version of the policy, and samples from it."""

import os
import signal

import torch
import torch.distributed as dist

import weightwire as ww
from parallel_llama import ParallelLlama
from task import ANSWER_LENGTH, GROUP_SIZE, MODEL, VOCAB, WORKER_RANKS, Samples


class Rollout:
    def __init__(self, server: str | None, rendezvous: str, rank: int, seed: int) -> None:
        # The group is this worker's alone, so workers come and go without the others knowing.
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=WORKER_RANKS)
        self.client = ww.connect(server)
        self.model = ParallelLlama()
        # With one seed, all the ranks of a worker draw the same tokens.
        self.generator = torch.Generator().manual_seed(seed)

    def generate(self, version: str) -> Samples:
        # This waits for the version. Afterwards this rank serves it too, until its next pull.
        report = self.client.pull(MODEL, version, into=self.model.views()).report
        return Samples(*self._sample(), fetched=torch.tensor(report.wire_bytes / report.nbytes))

    def crash(self) -> None:
        """Die as on a preempted machine, with no word to the coordinator."""
        os.kill(os.getpid(), signal.SIGKILL)

    def _sample(self) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = torch.arange(VOCAB).repeat_interleave(GROUP_SIZE).unsqueeze(1)
        chosen = []
        for _ in range(ANSWER_LENGTH):
            log_probs = self.model.next_log_probs(tokens)
            token = torch.multinomial(log_probs.exp(), 1, generator=self.generator)
            chosen.append(log_probs.gather(1, token))
            tokens = torch.cat([tokens, token], 1)
        groups = (VOCAB, GROUP_SIZE, -1)
        return tokens.view(groups), torch.cat(chosen, 1).view(groups)
