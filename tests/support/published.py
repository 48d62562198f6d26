"""Writes models in the layouts of published checkpoints, with none of aiter_go's code.

A packer takes the weights [N, K] of a layer. It returns the layer's tensors by suffix, and the numbers they stand for.
"""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

import reference as ref
import tiny


def words(nibbles):
    """Integers 0..15 as int32 along the last axis, the first in the lowest bits."""
    return ref.pack(nibbles.to(torch.uint8)).flatten().view(torch.int32).view(len(nibbles), -1)


def _int4(weight, group, symmetric, act_order):
    """Levels and zero points from 0 to 15. Each scale has so few bits that fp16 and bf16 hold every weight."""
    n, k = weight.shape
    group = k if group == -1 else group
    groups = torch.arange(k, dtype=torch.int32) // group
    if act_order is not None:
        groups = groups[torch.randperm(k, generator=torch.Generator().manual_seed(act_order))]
    scales = torch.randint(4, 8, (n, k // group)) / 256
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape)
    levels = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return levels, zeros, scales, groups, (levels - zeros[:, groups]) * scales[:, groups]


def gptq(weight, group=32, symmetric=True, version=1, act_order=None):
    """`act_order` seeds the order of the inputs."""
    levels, zeros, scales, groups, decoded = _int4(weight, group, symmetric, act_order)
    stored = words(zeros.T) - (0x11111111 if version == 1 else 0)
    return {"qweight": words(levels).T, "qzeros": stored, "scales": scales.T.half(), "g_idx": groups}, decoded


def gptq_embedding(weight):
    tensors, decoded = gptq(weight.T, version=2)
    return tensors, decoded.T


def gptq_config(group=32, symmetric=True, version=1, act_order=None):
    fixed = {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    return fixed | {"group_size": group, "sym": symmetric, "desc_act": act_order is not None}


def pack_quantized(weight, group=32, symmetric=True, act_order=None):
    levels, zeros, scales, groups, decoded = _int4(weight, group, symmetric, act_order)
    tensors = {"weight_packed": words(levels), "weight_scale": scales.bfloat16()}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    tensors |= {} if act_order is None else {"weight_g_idx": groups}
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, decoded


def pack_quantized_config(group=32, symmetric=True, act_order=None):
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "actorder": None if act_order is None else "group"}
    weights |= {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def autoawq(weight):
    levels, zeros, scales, _, decoded = _int4(weight, 32, False, None)
    return {"qweight": ref.pack_awq(levels.T), "qzeros": ref.pack_awq(zeros.T), "scales": scales.T.half()}, decoded


AUTOAWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def modelopt(weight, input_scale=0.004):
    codes, scales, overall = ref.quantize_nvfp4(weight)
    tensors = {"weight": ref.u8(codes), "weight_scale": scales.view(torch.float8_e4m3fn), "weight_scale_2": overall}
    tensors |= {} if input_scale is None else {"input_scale": torch.tensor(input_scale)}
    return tensors, ref.decode_nvfp4(codes, scales, overall)


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


def deepseek_fp4(weight):
    codes, scales = ref.quantize_mxfp4(weight)
    tensors = {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
    return tensors, ref.decode_mxfp4(codes, scales)


def fp8(weight, block=None, suffix="weight_scale", dtype=torch.float32):
    """Without a `block`, with one scale. A `dtype` of one byte stores the scales' exponents."""
    n, k = weight.shape
    height, width = block or weight.shape
    exponents = torch.randint(118, 121, (ref.ceil_div(n, height), ref.ceil_div(k, width)), dtype=torch.uint8)
    scales = ref.decode_e8m0(exponents)
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:n, :k]
    codes = (weight / spread).clamp(-448, 448).float().to(torch.float8_e4m3fn)
    stored = exponents.view(dtype) if dtype.itemsize == 1 else scales.to(dtype)
    return {"weight": codes, suffix: stored if block else stored.reshape(())}, codes.double() * spread


def publish(model, folder, settings, packers, **config):
    """Packs each layer whose name on disk matches a key of `packers`. Returns the float model that it stands for.

    A packer that needs the layer's name has the attribute `named`. `config` changes fields of the model's config.
    """
    plain = folder.with_name(f"{folder.name}-floats")
    model.save_pretrained(plain)
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    floats, stored = {key: x.clone() for key, x in load_file(plain / "model.safetensors").items()}, {}
    for key, tensor in floats.items():
        layer = key.removesuffix(".weight")
        packer = next((each for pattern, each in packers.items() if re.search(pattern, layer)), None)
        if packer is None or layer == key or tensor.dim() != 2:
            stored[key] = tensor
            continue
        tensors, decoded = packer(tensor, layer) if hasattr(packer, "named") else packer(tensor)
        stored |= {f"{layer}.{suffix}": each.contiguous() for suffix, each in tensors.items()}
        tensor.copy_(decoded)
    for tensors, target in ((floats, plain), (stored, folder)):
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    with tiny.editing(folder / "config.json") as values:
        values.update(config, quantization_config=settings)
    return type(model).from_pretrained(plain)
