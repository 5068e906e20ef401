"""Decide whether an example that has shrunk to fit `data.max_sample_tokens` is still fit to train on."""

from dataclasses import replace

from vidllm.data.processing.media_format import UNLIMITED
from vidllm.errors import BadSample
from vidllm.types import Example

_LEAST_KEPT = 1 / 8
"""Media that a long text leaves less of than this no longer show what the text is about."""


def within_limit(example: Example, whole: Example, max_tokens: int | None, format_2: bool) -> Example:
    """Return an example whose media have shrunk from those of `whole`, if that has left it fit to train on."""
    limit = max_tokens or UNLIMITED
    if len(example.input_ids) > limit and example.is_sound.any():
        raise BadSample(
            f"it has at least {len(example.input_ids):,} tokens even with the fewest frames, and its sound, which "
            f"is never cut, takes {example.is_sound.sum():,}. Raise data.max_sample_tokens, give it a start and "
            "an end, or set video.sound=false."
        )
    if len(example.input_ids) > limit:
        return _truncated(example, limit, is_allowed=format_2)
    kept = example.num_visual_tokens
    is_crowded_out = 2 * (len(example.input_ids) - kept) > limit
    if is_crowded_out and kept < _LEAST_KEPT * whole.num_visual_tokens and not format_2:
        raise BadSample(
            f"its text leaves its media only {kept:,} of their {whole.num_visual_tokens:,} tokens. "
            "Raise data.max_sample_tokens."
        )
    return replace(example, is_shrunk=len(example.input_ids) < len(whole.input_ids) or whole.is_shrunk)


def _truncated(example: Example, limit: int, is_allowed: bool) -> Example:
    """Return the example without the end of its text, as formats 1 and 2 allowed if its media and a label stayed."""
    cut = replace(example, input_ids=example.input_ids[:limit], labels=example.labels[:limit])
    if not is_allowed:
        lost = "the end of its answer"
    elif not cut.num_label_tokens:
        lost = "its answer"
    elif example.visual_positions.max(initial=0) >= limit:
        lost = "its media"
    else:
        return cut
    raise BadSample(
        f"it has at least {len(example.input_ids):,} tokens even with the fewest frames, and cutting it to "
        f"{limit:,} would lose {lost}. Raise data.max_sample_tokens."
    )
