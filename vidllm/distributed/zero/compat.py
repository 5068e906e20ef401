"""Keep DeepSpeed from idling a GPU. None of this changes a result, and all of it reaches into its ZeRO-3 optimizer.

`overlap_comm` would do some of it, but also moves the gradients' reduction to another stream.
"""

from collections import deque
from typing import Any

import torch
from torch import nn


def remove_single_gpu_waits(optimizer: Any, sharding: dict[str, Any]) -> None:
    """For a single GPU, where the host would wait for the computing stream in every layer and after every row."""
    if sharding["overlap_comm"]:
        return
    if sharding.get("offload_param", {}).get("device") == "cpu":
        _fetch_aside(optimizer.parameter_offload.get_param_coordinator())
    if "offload_optimizer" not in sharding:  # It is the computing stream, and only kernels on it read the gradients.
        optimizer.reduce_and_partition_stream.synchronize = lambda: None


def skip_speculative_step(optimizer: Any) -> None:
    """Have the overlapped optimizer leave this update's weights alone until their gradient's norm is known.

    What it computes during backward is thrown away if the gradient is clipped, and delays the pass that counts.
    It does the same by itself for weights that were used without a graph, so they are all marked as such.
    """
    weights = (optimizer.get_param_id(weight) for group in optimizer.fp16_groups for weight in group)
    optimizer._reflow_checkpoint_visits.update(dict.fromkeys(weights, (0, False)))


def _fetch_aside(coordinator: Any) -> None:
    """Copy offloaded weights on a stream of their own, while the layer before them computes."""
    coordinator._PartitionedParameterCoordinator__allgather_stream = torch.cuda.Stream()
    fetch, launched = coordinator.fetch_sub_module, deque[torch.cuda.Event]()

    def paced_fetch(module: nn.Module, forward: bool) -> None:
        """Keep the host two layers ahead. Further, it would fetch weights faster than the GPU lets go of them."""
        launched.append(torch.cuda.current_stream().record_event())
        if len(launched) > 2:
            launched.popleft().synchronize()
        fetch(module, forward)

    coordinator.fetch_sub_module = paced_fetch
