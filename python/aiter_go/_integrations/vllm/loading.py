"""Chooses a method for each of vLLM's layers, and gives vLLM's loader the tensors that go with those choices."""

import copy
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.weight_utils import get_quant_config

from aiter_go import _invariance
from aiter_go._checkpoints.files import Folder
from aiter_go._integrations.vllm import NAME, gating, options, sources
from aiter_go._integrations.vllm.experts import AiterGoMoEMethod, can_fuse
from aiter_go._integrations.vllm.kernels import Demands
from aiter_go._integrations.vllm.linear import AiterGoLinearMethod
from aiter_go._integrations.vllm.stand_ins import StandIns
from aiter_go._messages import some

logger = init_logger(f"vllm.{NAME}")  # vLLM shows only its own loggers' lines

Weights = Iterable[tuple[str, Tensor]]


class Loading:
    """One checkpoint in one worker. Layers go by their names on disk, which `names` has for vLLM's prefixes."""

    def __init__(self, model_name: str) -> None:
        engine = get_current_vllm_config()
        draft = getattr(engine.speculative_config, "draft_model_config", None)
        model = engine.model_config if model_name == engine.model_config.model or draft is None else draft
        _check_engine(engine)
        hub = {"revision": model.revision, "token": model.hf_token, "cache_dir": engine.load_config.download_dir}
        precision, quantizing = options.read(engine.additional_config)
        self.checkpoint = sources.read(Folder(model.model, **hub), quantizing, model.dtype)
        self.stand_ins = StandIns(self.checkpoint.layers)
        self.names = {name: name for name in (*self.checkpoint.layers, *self.checkpoint.mixtures, *self.checkpoint.fp8)}
        needs_stock = self.checkpoint.fp8 or self.checkpoint.has_kv_scales
        self.stock = _stock_config(model, engine.load_config) if needs_stock else None
        self.dtype, self.has_adapters = model.dtype, engine.lora_config is not None
        most_tokens = engine.scheduler_config.max_num_batched_tokens * engine.parallel_config.data_parallel_size
        self.demands = Demands(most_tokens, precision)
        if any(name.rpartition(".")[2] == "lm_head" for name in self.checkpoint.layers):
            model.hf_config.tie_word_embeddings = model.hf_text_config.tie_word_embeddings = False
        if envs.VLLM_BATCH_INVARIANT:
            _invariance.hold()
        _intercept_weights()

    def rename(self, mapper: Any) -> None:
        """A model inside another maps the names that the outer one has mapped."""
        mapped = mapper.apply_dict({f"{prefix}.weight": name for prefix, name in self.names.items()})
        self.names |= {key.removesuffix(".weight"): name for key, name in mapped.items()}
        if self.stock:
            self.stock.apply_vllm_mapper(mapper)

    def method(self, layer: nn.Module, prefix: str, joined: dict[str, list[str]]) -> Any:
        checkpoint, floats = self.checkpoint, UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, RoutedExperts):
            _keep_router_logits_contiguous()
            names = [self.names.get(prefix) or self._mixture_in_block(prefix)]
            if (experts := checkpoint.mixtures.get(names[0])) and can_fuse(experts):
                if self.has_adapters:  # vLLM would put its own kernels in place of ours
                    raise ValueError(f"{names[0]} are packed experts, which {NAME} cannot run with --enable-lora")
                return AiterGoMoEMethod(layer.moe_config, names[0], experts, self.demands)
        elif isinstance(layer, (LinearBase, ParallelLMHead)):
            stem, dot, leaf = prefix.rpartition(".")
            parts = [prefix] if prefix in self.names else [stem + dot + part for part in joined.get(leaf, [leaf])]
            names = [self.names.get(part, "") for part in parts]
            if all(name in checkpoint.layers for name in names):
                return AiterGoLinearMethod(prefix, names, self.stand_ins, self.demands)
        elif isinstance(layer, VocabParallelEmbedding):
            return None
        else:  # attention, whose method loads the KV cache's scales
            names = []
        if self.stock is None or not all(name in checkpoint.fp8 for name in names):
            return floats
        self.stock.packed_modules_mapping = joined
        return self.stock.get_quant_method(layer, prefix)

    def _mixture_in_block(self, prefix: str) -> str:
        """Some models rename their experts only as they load them."""
        mixtures = {known: name for known, name in self.names.items() if name in self.checkpoint.mixtures}
        found = {name for known, name in mixtures.items() if _block(known) == _block(prefix)}
        return found.pop() if len(found) == 1 else ""

    def weights(self, stored: Weights, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """The checkpoint as if it were one of floats, less the experts, whose method reads them itself."""
        checkpoint = self.checkpoint
        if not self.has_adapters:  # whose part comes between a product and its activation
            gating.offer(model)
        for name, tensor in stored:
            if name not in checkpoint.stored:  # some models load a second checkpoint
                yield name, tensor
            elif name in checkpoint.rest:
                yield name, checkpoint.stored[name].mapped  # of two copies, the one that the index names
        methods = [getattr(module, "quant_method", None) for module in model.modules()]
        ours = {name for method in methods if isinstance(method, AiterGoLinearMethod) for name in method.names}
        yield from ((f"{name}.weight", self.stand_ins[name]) for name in checkpoint.layers if name in ours)

        ours |= {method.name for method in methods if isinstance(method, AiterGoMoEMethod)}
        here = {_block_number(name) for name, _ in model.named_parameters()}  # a pipeline's stage has only some
        others = [*checkpoint.layers, *checkpoint.mixtures]
        if others := [name for name in others if name not in ours and _block_number(name) in here]:
            logger.warning("%s cannot run %s in 4 bits in this model: vLLM gets floats", NAME, some(others))
        for name in others:
            yield from checkpoint.floats(name, self.dtype)


def _check_engine(engine: Any) -> None:
    if not isinstance(get_model_loader(engine.load_config), DefaultModelLoader):
        raise ValueError(
            f"--load-format is {engine.load_config.load_format}, and --quantization {NAME} reads "
            "safetensors files from a folder or the model hub: expected auto"
        )
    if engine.offload_config.uva.cpu_offload_gb or engine.offload_config.prefetch.offload_group_size:
        raise ValueError(f"--quantization {NAME} cannot offload: expected no --cpu-offload-gb or --offload-group-size")


def _keep_router_logits_contiguous() -> None:
    """Inductor may pad a product's columns to a multiple of 8, and vLLM's top-k kernels disregard the rows' stride."""
    get_current_vllm_config().compilation_config.inductor_compile_config["shape_padding"] = False


def _block(name: str) -> str:
    return re.sub(r"(\.\d+)\..*", r"\1", name)


def _block_number(name: str) -> str | None:
    return next((part for part in name.split(".") if part.isdecimal()), None)


def _stock_config(model_config: Any, load_config: Any) -> Any:
    """The quantization config that vLLM would have chosen without the option."""
    model_config = copy.copy(model_config)
    model_config.quantization = None
    model_config._verify_quantization()
    return get_quant_config(model_config, load_config)


@functools.cache
def _intercept_weights() -> None:
    """vLLM has chosen its loader before it asks a quantization config anything, and has no hook for the tensors."""
    original = DefaultModelLoader.get_all_weights

    def get_all_weights(loader: Any, model_config: Any, model: nn.Module) -> Weights:
        stored = original(loader, model_config, model)
        if model_config.quantization == NAME:
            for module in model.modules():
                if loading := getattr(getattr(module, "quant_config", None), "loading", None):
                    return loading.weights(stored, model)
        return stored

    DefaultModelLoader.get_all_weights = get_all_weights
