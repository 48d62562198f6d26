import os

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_on_cpu import operators


class TorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # Inductor would spend minutes in the C++ compiler

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.compute_slot_mapping_kernel_impl = operators.slot_mapping
        torch.ops._C.silu_and_mul = None  # 0.26 looks it up, and never calls it
        torch.ops._moe_C.topk_softmax = operators.topk_softmax

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # as on a GPU; a spawned worker imports for 20 s

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        from vllm.model_executor.layers import utils
        from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, ops
        from vllm.v1.sample.ops import topk_topp_sampler

        for name in ("apply_top_k_top_p_cpu", "apply_top_k_top_p_triton"):
            setattr(topk_topp_sampler, name, topk_topp_sampler.apply_top_k_top_p_pytorch)
        utils.check_cpu_sgl_kernel = lambda *_, **__: False  # float layers would use it on CPUs with AMX
        CPUAttentionBackend.supports_batch_invariance = classmethod(lambda _: True)  # ours takes one request at a time
        ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        ops.cpu_attn_reshape_and_cache = operators.write_cache
        ops.cpu_attention_with_kv_cache = operators.attention
        return super().get_attn_backend_cls(*args, **kwargs)
