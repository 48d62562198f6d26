"""`make test-vllm` runs this folder, in an environment that has vLLM. Without a GPU, engines run on `platform/`."""

import importlib.util
import os

import torch

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["*"]

_EVERYWHERE = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # for sending a function to the workers
    "VLLM_DISABLE_COMPILE_CACHE": "1",
}
_ON_CPU = {
    "TEST_VLLM_ON_CPU": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_CI_ENV": "1",  # torch.compile traces, and skips Inductor
    "OMP_NUM_THREADS": "1",
    # vLLM's model runner then has its Triton kernels interpreted.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
}
if not collect_ignore_glob:
    os.environ |= _EVERYWHERE
    if not torch.cuda.device_count():
        os.environ |= _ON_CPU
        torch.set_num_threads(1)
