"""What each rank of a Megatron job does in the tests. Megatron itself runs, on the CPU."""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AutoConfig

from tests.support.tiny_models import TOKENS, loaded, logits, spoiled
from weightwire.integrations.megatron import shards, split

with warnings.catch_warnings(action="ignore"):  # Of each accelerator library that is absent.
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import grouped_gemm_util, moe_utils

VOCABULARY, PADDED = 1001, 1536  # The last of four ranks has only padding.

_OURS, _THEIRS = "decoder.layers.*.mlp", "model.layers.*.block_sparse_moe"
MIXTRAL = {
    f"{_OURS}.router.weight": f"{_THEIRS}.gate.weight",
    f"{_OURS}.experts.*.linear_fc1.weight": split(
        f"{_THEIRS}.experts.*.w1.weight", f"{_THEIRS}.experts.*.w3.weight", dim=0
    ),
    f"{_OURS}.experts.*.linear_fc2.weight": split(f"{_THEIRS}.experts.*.w2.weight", dim=1),
}

_held = ExitStack()
last_built = []  # How a model reaches a test, since results travel as JSON.


def _grouped_matmul(rows, matrices, counts, trans_b):
    return torch.cat([a @ b for a, b in zip(rows.split(counts.tolist()), matrices, strict=True)])


@cache
def _group(world, ranks):
    return dist.new_group(ranks)


def _reused_group(ranks, **options):
    """Megatron makes dozens of groups and ends none, and gloo polls in a thread for each."""
    return _group(dist.group.WORLD, tuple(ranks))


@contextmanager
def parallel(tp=1, pp=1, vp=None, ep=1, etp=None):
    """Megatron's groups, with the CPU for its device and plain torch for its one CUDA kernel."""
    with (
        mock.patch("torch.cuda.current_device", lambda: "cpu"),
        mock.patch("torch.cuda.Stream"),
        mock.patch.object(parallel_state, "create_group", _reused_group),
        mock.patch("torch.Tensor.cuda", lambda tensor: tensor),
        mock.patch.object(CudaRNGStatesTracker, "fork", lambda *args: nullcontext()),
        mock.patch.object(moe_utils, "te_general_gemm", None, create=True),
        mock.patch.multiple(
            grouped_gemm_util,
            grouped_gemm_is_available=lambda: True,
            ops=SimpleNamespace(gmm=_grouped_matmul),
        ),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(action="ignore"),
    ):
        parallel_state.initialize_model_parallel(
            tp,
            pp,
            vp,
            expert_model_parallel_size=ep,
            expert_tensor_parallel_size=etp,
            create_gloo_process_groups=False,
        )
        try:
            yield {
                "tensor_model_parallel_size": tp,
                "pipeline_model_parallel_size": pp,
                "virtual_pipeline_model_parallel_size": vp,
                "expert_model_parallel_size": ep,
                "expert_tensor_parallel_size": etp,
            }
        finally:
            parallel_state.destroy_model_parallel()


def _settings_like(theirs):
    settings = {
        "num_layers": theirs.num_hidden_layers,
        "hidden_size": theirs.hidden_size,
        "ffn_hidden_size": theirs.intermediate_size,
        "num_attention_heads": theirs.num_attention_heads,
        "num_query_groups": theirs.num_key_value_heads,
        "kv_channels": theirs.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": theirs.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": getattr(theirs, "mlp_bias", False),
        "add_qkv_bias": theirs.model_type.startswith("qwen2"),
        "qk_layernorm": theirs.model_type.startswith("qwen3"),
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
    }
    if experts := getattr(theirs, "num_experts", None):
        dense = getattr(theirs, "mlp_only_layers", [])
        shared = getattr(theirs, "shared_expert_intermediate_size", None)
        settings |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": getattr(theirs, "moe_intermediate_size", None),
            "moe_router_topk": theirs.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(theirs, "norm_topk_prob", True),
            "moe_layer_freq": [int(n not in dense) for n in range(theirs.num_hidden_layers)],
            "moe_shared_expert_intermediate_size": shared,
            "moe_shared_expert_gate": bool(shared),
        }
    return settings


def built(folder, sizes, padded=PADDED, **changes):
    """This rank's chunks of a model with the checkpoint's architecture, and NaN for weights."""
    theirs = AutoConfig.from_pretrained(folder)
    config = TransformerConfig(**_settings_like(theirs) | sizes | changes)
    virtual = config.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(virtual) if virtual else [None]:
        chunk = GPTModel(
            config,
            get_gpt_decoder_block_spec(config, False, config.normalization, vp_stage=stage),
            vocab_size=padded,
            max_sequence_length=TOKENS.shape[1],
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            parallel_output=False,
            share_embeddings_and_output_weights=theirs.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=theirs.rope_parameters["rope_theta"],
            vp_stage=stage,
        )
        chunks.append(spoiled(chunk).eval())
    return chunks


def views_of(chunks, folder):
    mixtral = AutoConfig.from_pretrained(folder).model_type == "mixtral"
    return shards(chunks, vocab_size=VOCABULARY, mapping=MIXTRAL if mixtral else None)


@torch.no_grad()
def assert_computes_as(chunks, folder):
    """A mapping that is wrong in the same way in both directions fails only here."""
    batch, length = TOKENS.shape
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    sends = []
    for chunk in chunks:
        if not chunk.pre_process:
            hidden = torch.empty(length, batch, chunk.config.hidden_size)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        output = chunk(TOKENS, torch.arange(length).expand(batch, -1), future)
        if chunk.post_process:
            expected = logits(loaded(folder))
            torch.testing.assert_close(output[..., :VOCABULARY], expected, rtol=0, atol=1e-3)
            assert output[..., VOCABULARY:].isnan().all(), "the padding was written"
        else:
            following = parallel_state.get_pipeline_model_parallel_next_rank()
            sends.append(dist.isend(output.contiguous(), following))
    for send in sends:
        send.wait()


def _data_parallel(chunk):
    """This moves the parameters into one flat buffer."""
    how = DistributedDataParallelConfig(use_distributed_optimizer=True)
    return DistributedDataParallel(chunk.config, how, chunk)


def load_and_publish(client, folder, model, layout, wrapped=False, **changes):
    with parallel(**layout) as sizes:
        chunks = built(folder, sizes, **changes)
        views = views_of(list(map(_data_parallel, chunks)) if wrapped else chunks, folder)
        client.load(folder, into=views, serve=False)
        assert_computes_as(chunks, folder)
    place = {"rank": dist.get_rank(), "world_size": dist.get_world_size(), "run": "first"}
    _held.enter_context(client.publish(model, "v1", views, **place))
    return sorted(views)


def pull(client, folder, model, layout, **changes):
    with parallel(**layout) as sizes:
        chunks = built(folder, sizes, **changes)
        client.pull(model, "v1", into=views_of(chunks, folder), serve=False)
        assert_computes_as(chunks, folder)


def build_alone(client, folder, **changes):
    with parallel() as sizes:
        last_built[:] = built(folder, sizes, **changes)


def release(client):
    _held.close()
