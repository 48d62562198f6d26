"""Two ranks."""

import pytest
import torch
from engines import DENSE, LINEAR, MIXTURE, engine, save, serves

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


def test_tensor_parallel_layers(tmp_path):
    """The ranks share one head of keys and values, and the second has some of the output layer's padding."""
    save(tmp_path, "awq", options={"head": True}, num_key_value_heads=1)
    serves(tmp_path, DENSE | {"lm_head": LINEAR}, ranks=2, tensor_parallel_size=2)


def test_tensor_parallel_experts(tmp_path):
    """They have biases, and three blocks for two ranks."""
    serves(save(tmp_path, "mxfp4", "gpt_oss", intermediate_size=96), MIXTURE, ranks=2, tensor_parallel_size=2)


def test_expert_parallel(tmp_path):
    serves(save(tmp_path, "nvfp4", "qwen3_moe"), MIXTURE, ranks=2, tensor_parallel_size=2, enable_expert_parallel=True)


def test_pipeline_parallel(tmp_path):
    serves(save(tmp_path, "nvfp4", "qwen3_moe"), MIXTURE, ranks=2, pipeline_parallel_size=2)


def test_a_shard_that_cuts_a_block_stops_the_start(tmp_path, capfd):
    save(tmp_path, "awq", intermediate_size=384)
    with pytest.raises(Exception, match="initialization failed"), engine(tmp_path, tensor_parallel_size=2):
        pass
    assert "192 of the 384 inputs of model.layers.0.mlp.down_proj, which cuts a block" in "".join(capfd.readouterr())
