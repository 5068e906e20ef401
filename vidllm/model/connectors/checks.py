"""Try a user's connector, on the CPU, for the mistakes that would make a run hang or train wrongly."""

import copy
from collections.abc import Sequence

import torch

from vidllm.errors import VidllmError, format_list
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.types import FrameGroup, VisualTokenLayout

_QUESTIONS = ("What happens?", "Why?", "Who is there?")


def check_connector(connector: Connector, dims: ConnectorDims) -> None:
    """Raise a `VidllmError` if a connector, on the CPU and in fp32, breaks a rule that training relies on."""
    if not isinstance(getattr(connector, "layout", None), VisualTokenLayout):
        raise _error(connector, "must set self.layout to a vidllm.VisualTokenLayout.")
    features, groups = _probe(connector, dims)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        connector = _as_if_trained(connector)
        _check_outputs(connector, dims, features, groups)
        _check_outputs(connector, dims, torch.zeros_like(features[:1]), [groups[0]._replace(question="")])
        _check_independence(connector, features, groups)


@torch.no_grad()
def check_reloading(first: Connector, second: Connector, dims: ConnectorDims) -> None:
    """Raise a `VidllmError` unless two connectors from different seeds agree once they have the same saved weights."""
    second.load_state_dict(first.state_dict())
    features, groups = _probe(first, dims)
    if _differ(first.eval()(features, groups), second.eval()(features, groups)):
        raise _error(
            first,
            "has random values that are not in its state_dict, so each rank and each load would get another model. "
            "Make them parameters or persistent buffers.",
        )


@torch.no_grad()
def reads_question(connector: Connector, dims: ConnectorDims) -> bool:
    """Say whether a connector, on the CPU and in fp32, looks at the question or gives other tokens for another."""
    looked = False

    class Watched(FrameGroup):
        def __getattribute__(self, name: str) -> object:
            nonlocal looked
            looked |= name == "question"
            return super().__getattribute__(name)

    features, groups = _probe(connector, dims)
    connector = _as_if_trained(connector).eval()
    others = [Watched(*group._replace(question="And then?")) for group in groups]
    return not torch.equal(connector(features, groups), connector(features, others)) or looked


def _probe(connector: Connector, dims: ConnectorDims) -> tuple[torch.Tensor, list[FrameGroup]]:
    frames = tuple(range(connector.layout.frames_per_group))
    shape = (len(_QUESTIONS), len(frames), dims.patches, dims.vision_dim)
    features = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return features, [FrameGroup(index, frames, question) for index, question in enumerate(_QUESTIONS)]


@torch.no_grad()
def _as_if_trained(connector: Connector) -> Connector:
    """Return a copy with noise on its weights, since a gate that starts at zero hides what is behind it."""
    connector = copy.deepcopy(connector).train()
    generator = torch.Generator().manual_seed(0)
    for weight in connector.parameters():
        if weight.requires_grad and not weight.any():
            weight.normal_(std=0.1, generator=generator)
    return connector


def _check_outputs(
    connector: Connector, dims: ConnectorDims, features: torch.Tensor, groups: Sequence[FrameGroup]
) -> None:
    layout = connector.layout
    inputs = features.clone().requires_grad_()
    expected = [len(groups), layout.tokens_per_group + layout.num_separator_tokens, dims.llm_dim]
    tokens = connector(inputs, groups)
    found = list(tokens.shape) if isinstance(tokens, torch.Tensor) else f"a {type(tokens).__name__}"
    if found != expected:
        raise _error(
            connector,
            f"returns {found} for features {list(inputs.shape)}, but its layout and llm_dim call for {expected}.",
        )
    if not tokens.isfinite().all():
        raise _error(connector, "returns NaN or infinity. It must take features of zeros too.")
    trainable = {name: weight for name, weight in connector.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(tokens.sum(), [inputs, *trainable.values()], allow_unused=True)[1:]
    if unused := [name for name, gradient in zip(trainable, gradients, strict=True) if gradient is None]:
        raise _error(
            connector,
            f"does not always use {format_list(unused)}, so ranks could hang or mix up gradients. Use every parameter "
            "in every call, or freeze those that are unused.",
        )


@torch.no_grad()
def _check_independence(connector: Connector, features: torch.Tensor, groups: Sequence[FrameGroup]) -> None:
    def in_training(inputs: torch.Tensor) -> torch.Tensor:
        torch.default_generator.manual_seed(0)  # Dropout then draws the same each time.
        return connector.train()(inputs, groups)

    changed = features.clone()
    changed[1] = 2 * changed[1].flip(-1) + 1
    mixes = _differ(in_training(changed)[::2], in_training(features)[::2])
    alone = [connector.eval()(of_group[None], [group]) for of_group, group in zip(features, groups, strict=True)]
    if mixes or _differ(connector(features, groups), torch.cat(alone)):
        raise _error(
            connector,
            "mixes frame groups, as batch normalisation or a recurrence would, so its tokens would depend on other "
            "samples and on video.connector_frames. To combine frames, raise frames_per_group in its layout.",
        )


def _differ(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((found - expected).norm() > 1e-3 * expected.norm())


def _error(connector: Connector, problem: str) -> VidllmError:
    return VidllmError(f"The connector {type(connector).__name__} {problem}")
