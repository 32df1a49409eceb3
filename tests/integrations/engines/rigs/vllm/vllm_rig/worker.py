"""vLLM's own CPU worker. Importing it from here puts the stand-in kernels in place."""

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_rig import kernels

__all__ = ["CPUWorker"]

_cpu_ops.gather_block_table_cpu = kernels.gather_block_tables
_cpu_ops.compute_slot_mapping_cpu = kernels.map_cache_slots
_cpu_ops.prepare_prefill_inputs_cpu = kernels.fill_prompt_tokens
_cpu_ops.prepare_pos_seq_lens_cpu = kernels.fill_positions
_cpu_ops.combine_sampled_and_draft_tokens_cpu = kernels.fill_sampled_tokens
_cpu_ops.post_update_cpu = kernels.record_step
_cpu_ops.gumbel_sample_cpu = kernels.sample
_cpu_ops.cpu_attn_get_scheduler_metadata = kernels.do_nothing
_cpu_ops.cpu_attn_reshape_and_cache = kernels.write_cache
_cpu_ops.cpu_attention_with_kv_cache = kernels.attend
torch.ops._C.init_cpu_memory_env = kernels.do_nothing
torch.ops._C.prepack_moe_weight = kernels.pack_experts
torch.ops._C.cpu_fused_moe = kernels.run_experts
CPUUnquantizedExperts.apply = kernels.with_local_experts(CPUUnquantizedExperts.apply)
