"""Put weights into modules, and take them out, whether or not ZeRO-3 has partitioned them."""

from collections.abc import Callable, Collection, Iterator, Mapping

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import GatheredParameters
from torch import nn

from vidllm.compat.torch import full_shape
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, format_list

Weights = Mapping[str, torch.Tensor]


@torch.no_grad()
def load_weights(
    module: nn.Module,
    weights: Weights | Callable[[], Weights],
    source: str = "the state dict",
    only: Collection[str] | None = None,
) -> None:
    """Collective. A strict `load_state_dict` that also works under ZeRO-3. Call it before `deepspeed.initialize`.

    Only rank 0's weights count, so pass a function to have no other rank read them. A missing, surplus or misshapen
    weight raises on every rank, before anything has changed. `only` names the tensors to load, if not all.
    """
    tensors = _tensors(module, only)
    given: dict[str, torch.Tensor] = {}

    def read() -> dict[str, torch.dtype]:
        given.update(weights() if callable(weights) else weights)
        _check(tensors, given, required=module.state_dict().keys(), source=source)
        return {name: tensor.dtype for name, tensor in given.items()}

    dtypes = collectives.run_on_rank0(read, f"loading {source}")
    for tensor, names in tensors.items():
        if (name := next((name for name in names if name in dtypes), None)) is None:
            continue
        if not isinstance(tensor, nn.Parameter):  # zero.Init rounds buffers, such as RoPE's, to the model's type.
            tensor.data = tensor.data.to(dtypes[name])
        with GatheredParameters(tensor, modifier_rank=0):
            if collectives.rank() == 0:
                tensor.copy_(given[name])
        if collectives.world_size() > 1 and not hasattr(tensor, "ds_id"):
            shared = tensor.to(get_accelerator().current_device_name()).contiguous()
            dist.broadcast(shared, src=0)
            tensor.data = shared.to(tensor.device)


def stream_weights(module: nn.Module, only: Collection[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective, so every rank must exhaust it. Yield unsharded CPU tensors on rank 0, a tied one once."""
    saved = module.state_dict().keys()
    for tensor, names in _tensors(module, only).items():
        if names[0] in saved:
            with GatheredParameters(tensor):
                unsharded = tensor.detach().to("cpu", copy=True) if collectives.rank() == 0 else None
            if unsharded is not None:
                yield names[0], unsharded


def gather_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Collective. Return the unsharded state dict on rank 0, and an empty one elsewhere."""
    return dict(stream_weights(module))


def _tensors(module: nn.Module, only: Collection[str] | None) -> dict[torch.Tensor, list[str]]:
    """Map each parameter and buffer to its names, of which a tied one has several."""
    found: dict[torch.Tensor, list[str]] = {}
    for name, tensor in [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]:
        if only is None or name in only:
            found.setdefault(tensor, []).append(name)
    return found


def _check(tensors: dict[torch.Tensor, list[str]], given: Weights, required: Collection[str], source: str) -> None:
    missing = []
    misshapen = []
    untied = []
    for tensor, names in tensors.items():
        present = [name for name in names if name in given]
        if not present and names[0] in required:
            missing.append(names[0])
        for name in present:
            if tuple(given[name].shape) != full_shape(tensor):
                misshapen.append(f"{name} is {list(given[name].shape)}, not {list(full_shape(tensor))}")
            elif name != present[0] and not torch.equal(given[name], given[present[0]]):
                untied.append(f"{present[0]} and {name}")
    surplus = sorted(given.keys() - {name for names in tensors.values() for name in names})
    problems = {"missing": missing, "of the wrong shape": misshapen, "tied but different": untied, "surplus": surplus}
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {format_list(names)}" for kind, names in problems.items() if names)
        raise VidllmError(f"The weights in {source} do not fit the model. They are {listed}.")
