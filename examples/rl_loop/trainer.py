"""One rank of the FSDP2 trainer: it publishes its shards of the policy, and learns from samples."""

import time

import torch
import torch.distributed as dist

import task
import weightwire as ww

LEARNING_RATE = 4e-3
# The two sides sum in different orders, so their float32 results differ in the last digits.
LOG_PROB_TOLERANCE = 1e-4


class Trainer:
    def __init__(self, server: str | None) -> None:
        """The default process group must be the trainer's: `publish` takes its ranks from it."""
        self.client = ww.connect(server)
        self.model = sharded_policy()
        self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE)

    def publish(self, version: str) -> float:
        """Serve the live shards. Returns the seconds until the running workers had them."""
        start = time.perf_counter()
        self.holding = self.client.publish(task.MODEL, version, self.model)
        self.holding.wait_for_readers()
        return time.perf_counter() - start

    def learn(self, samples: list[task.Samples]) -> float:
        """Take one step of GRPO. Returns the largest gap between the two sides' log-probs."""
        # The weights may change only after this. It could follow `wait_for_readers` at once, but
        # that does not wait for a worker which is still starting.
        self.holding.release()

        tokens = own_share([each.tokens for each in samples])
        log_probs = self._log_probs(tokens)
        gap = require_on_policy(log_probs.detach(), own_share([each.log_probs for each in samples]))

        rewards = task.reward(tokens)
        spread, mean = torch.std_mean(rewards, dim=1, keepdim=True)
        advantages = (rewards - mean) / (spread + 1e-6)
        loss = -(advantages * log_probs.mean(-1)).mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return gap

    def _log_probs(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.model(tokens.flatten(0, 1)[:, :-1], use_cache=False).logits
        log_probs = logits.log_softmax(-1).unflatten(0, tokens.shape[:2])
        return log_probs.gather(-1, tokens[..., 1:, None]).squeeze(-1)


def sharded_policy() -> torch.nn.Module:
    # These take seconds to load, and other processes than the trainer's import this file too.
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=task.VOCAB,
        hidden_size=task.HIDDEN,
        intermediate_size=task.INTERMEDIATE,
        num_hidden_layers=task.LAYERS,
        num_attention_heads=task.HEADS,
        num_key_value_heads=task.KV_HEADS,
        head_dim=task.HEAD_SIZE,
        rope_theta=task.ROPE_THETA,
        rms_norm_eps=task.NORM_EPSILON,
    )
    model = LlamaForCausalLM(config)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def own_share(batches: list[torch.Tensor]) -> torch.Tensor:
    """This rank's prompts, each with the answers of all workers as one group."""
    return torch.cat(batches, 1).chunk(dist.get_world_size())[dist.get_rank()]


def require_on_policy(own: torch.Tensor, workers: torch.Tensor) -> float:
    gap = (own - workers).abs().max()
    dist.all_reduce(gap, dist.ReduceOp.MAX)
    if not gap <= LOG_PROB_TOLERANCE:
        raise RuntimeError(
            f"The samples are off policy: their log-probs are up to {gap:.1e} from the trainer's. "
            "Check that the workers' views name the right parts of their weights."
        )
    return gap.item()
