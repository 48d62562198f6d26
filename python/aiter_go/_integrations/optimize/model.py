"""What `optimize` adds to a model's class.

`generate` looks its decoding method up in the class, so the model gets a subclass of the same name, as under torch's
parametrizations. Everything before that method, from the config to the list of processors, stays transformers'.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aiter_go._integrations.optimize import Unsupported, loop, twin
from aiter_go._integrations.optimize.decoder import Decoder, lasting

_STATE = "_aiter_go_generation"
_OTHER_METHODS = {"_beam_search": "it is a beam search", "_assisted_decoding": "it is assisted decoding"}


def _say(said: set[str], text: str) -> None:
    if text not in said:
        said.add(text)
        warnings.warn(f"aiter_go.optimize: {text}", stacklevel=2)


class State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.decoder: Decoder | None = None
        self.say = functools.partial(_say, set())

    def ordinary(self, reason: object) -> None:
        self.say(f"generate runs the ordinary way, as {reason}")

    def current_decoder(self, model: Any) -> Decoder:
        """Starts afresh if the model has changed."""
        now = twin.signature(model)
        if self.decoder is None or self.decoder.signature != now:
            self.decoder = None
            self.decoder = Decoder(model, self.say)
            for each in (self.decoder.reader, self.decoder.stepper):
                del vars(each)[_STATE]  # a cycle would keep the weights alive after `del model`
        return self.decoder


def _state(model: Any) -> State:
    return vars(model).get(_STATE) or vars(model).setdefault(_STATE, State())


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _check_model(model: Any) -> None:
    stateful = getattr(model, "_is_stateful", False)
    if model.config.is_encoder_decoder or stateful or not model._supports_attention_backend:
        raise Unsupported(f"{type(model).__name__} is no decoder with transformers' common attention and cache")
    if model.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"the model is on {model.device}")


def _check_call(model: Any, config: Any, synced_gpus: bool) -> None:
    obstacles = {
        "it returns attentions or hidden states": config.output_attentions or config.output_hidden_states,
        "use_cache is off": not config.use_cache or (model.training and model.is_gradient_checkpointing),
        "the model is another's assistant": config.is_assistant,
        "synced_gpus is on": synced_gpus,
        "autocast is on": torch.is_autocast_enabled(model.device.type),
    }
    if reasons := [reason for reason, applies in obstacles.items() if applies]:
        raise Unsupported(reasons[0])


@functools.cache
def _subclass(base: Any) -> type:
    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        state, arguments = _state(self), (input_ids, logits_processor, stopping_criteria, generation_config)
        reason = "another call is using the model's static cache"
        if state.lock.acquire(blocking=False):
            try:
                with _on(self.device):
                    texts = _begin(self, input_ids, stopping_criteria, generation_config, synced_gpus, model_kwargs)
                    if isinstance(texts, loop.Texts):
                        return loop.sample(texts, *arguments, streamer)
                    reason = texts
            finally:
                state.lock.release()
        result = base._sample(self, *arguments, synced_gpus=synced_gpus, streamer=streamer, **model_kwargs)
        state.ordinary(reason)  # only now is it clear that the fault was not in the call
        return result

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        _state(self).decoder = None  # so that `.cpu()` frees the GPU
        return base._apply(self, *args, **kwargs)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        """A copy is optimized too, and builds its own graphs."""
        held = {name: value for name, value in self.__getstate__().items() if name != _STATE}
        return _new, (base,), held

    def announced(method: Callable[..., Any], reason: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            _state(self).ordinary(reason)
            return method(self, *args, **kwargs)

        return call

    members = {name: announced(getattr(base, name), reason) for name, reason in _OTHER_METHODS.items()}
    members |= {each.__name__: each for each in (_sample, _apply, __reduce_ex__)}
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__", "config_class")}
    return type(base)(base.__name__, (base,), members | names | {"_aiter_go_optimized": True})


def _new(base: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(base))


def _begin(
    model: Any, input_ids: Tensor, criteria: Any, config: Any, synced_gpus: bool, model_kwargs: Any
) -> loop.Texts | str:
    """The prompts, read; or why that has to be done the ordinary way."""
    try:
        _check_model(model)
        _check_call(model, config, synced_gpus)
        more = criteria.max_length - input_ids.shape[1]  # a criterion of the caller's overrules the config
        return loop.Texts(_state(model).current_decoder(model), input_ids, config, more, model_kwargs)
    except Unsupported as reason:
        return str(reason)
    except torch.OutOfMemoryError:
        _state(model).decoder = None
        return "the static cache does not fit in memory"
    except Exception as error:  # from the model's own code, which may expect anything of its layers and its cache
        return f"the model fails with joined layers or a static cache ({type(error).__name__}: {error})"


def install(model: Any) -> None:
    if not getattr(model, "_aiter_go_optimized", False):
        model.__class__ = _subclass(model.__class__)
    state = _state(model)
    try:
        _check_model(model)
        with state.lock, _on(model.device), lasting():
            state.current_decoder(model)
    except Unsupported as reason:
        state.ordinary(reason)
