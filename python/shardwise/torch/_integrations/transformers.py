"""transformers' models and pipelines. What is not on the mesh behaves as without this file."""

from typing import Any

import torch

import shardwise as sw
from shardwise._core import is_in_job
from shardwise.torch._api import mark_sharding
from shardwise.torch._device.tensor import DEVICE_TYPE
from shardwise.torch._integrations.gathering import gathered, has_mesh_tensors
from shardwise.torch._integrations.patching import around, has_mesh_parameters, when_imported
from shardwise.torch._models.layouts import annotation_of


def state_to_save(model: Any) -> Any:
    """What `save_pretrained` would write. For a PEFT model, that leaves out the frozen weights."""
    state = model.state_dict()
    if not hasattr(model, "peft_config"):
        return state
    from peft import get_peft_model_state_dict

    kept = {
        tensor.data_ptr()
        for adapter in model.peft_config
        for tensor in get_peft_model_state_dict(model, state, adapter).values()
    }
    return {name: tensor for name, tensor in state.items() if tensor.data_ptr() in kept}


def save_once(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """`save_pretrained` for a job: all processes gather the weights, and the first writes them."""
    given = kwargs.get("state_dict")
    if not is_in_job() or not (
        has_mesh_parameters(model) if given is None else has_mesh_tensors(given)
    ):
        return original(model, *args, **kwargs)
    is_writer = sw.process_index() == 0
    kwargs["state_dict"] = gathered(state_to_save(model) if given is None else given, is_writer)
    result = original(model, *args, **kwargs) if is_writer else None
    sw.barrier()
    return result


def _spec_for_any_shape(weight: torch.Tensor) -> tuple[sw.Mesh, list[Any]] | None:
    """The weight's annotation, with uneven cuts as proportions."""
    if (mark := annotation_of(weight)) is None:
        return None
    spec: Any = mark.spec
    even = sw.Sharding(mark.mesh, spec, weight.shape)
    return mark.mesh, [
        axes if mark.sizes(dim) == even.sizes(dim) else sw.Split(axes, weights=mark.sizes(dim))
        for dim, axes in enumerate(spec)
    ]


@when_imported("transformers.modeling_utils")
def _patch_models(module: Any) -> None:
    kind = module.PreTrainedModel
    around(kind, "save_pretrained")(save_once)

    @around(kind, "_apply")
    def apply(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Drops the kernels that were chosen for the device that the model comes from."""
        result = original(model, *args, **kwargs)
        if getattr(model, "use_kernels", False) and has_mesh_parameters(model):
            model.reset_kernels()
        return result

    @around(kind, "resize_token_embeddings")
    def resize_token_embeddings(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        marks = {name: _spec_for_any_shape(weight) for name, weight in model.named_parameters()}
        embeddings = original(model, *args, **kwargs)
        for name, weight in model.named_parameters():
            if (mark := marks.get(name)) is not None and annotation_of(weight) is None:
                mark_sharding(weight, *mark)
        return embeddings


@when_imported("transformers.integrations.hub_kernels")
def _patch_kernels(module: Any) -> None:
    @around(module, "_kernels_kernelize")
    def kernelize(original: Any, model: Any, *, device: Any = None, **options: Any) -> Any:
        """The hub has no kernels for the mesh, so each layer keeps its own forward."""
        if device != DEVICE_TYPE:
            return original(model, device=device, **options)
        with module.use_kernel_mapping({}, inherit_mapping=False):
            return original(model, device="cpu", **options)


@when_imported("transformers.pipelines.base")
def _patch_pipelines(module: Any) -> None:
    @around(module.Pipeline, "__init__")
    def init(original: Any, pipeline: Any, *args: Any, **kwargs: Any) -> None:
        model = args[0] if args else kwargs.get("model")
        is_free = kwargs.get("device") is None and getattr(model, "hf_device_map", None) is None
        if is_free and has_mesh_parameters(model):
            kwargs["device"] = torch.device(DEVICE_TYPE, 0)
        original(pipeline, *args, **kwargs)
