"""vLLM publishes no CPU wheel on PyPI. This platform runs its CUDA wheel, with torch for the missing CPU operators."""

import os


def platform():
    return "vllm_on_cpu.torch_platform.TorchPlatform" if os.environ.get("TEST_VLLM_ON_CPU") else None
