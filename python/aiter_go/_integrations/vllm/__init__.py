"""`vllm serve MODEL --quantization aiter_go`. docs/serving.md says how it works."""

NAME = "aiter_go"
