"""Draw each training video's augmentation, as a pure function of the seed, the step and the sample."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from vidllm.config import AugmentConfig, Config
from vidllm.data.dataset import Dataset, Group
from vidllm.errors import pluralize
from vidllm.scoring.sensitivity import falsifying_changes, falsifying_words
from vidllm.types import Augmentation, Sample

_DESCRIBED_SAMPLES = 2000


@dataclass(frozen=True)
class Augmenter:
    """Gives the media of a dataset's samples their draws. All that share a video get the same."""

    config: Config
    dataset: Dataset

    def __call__(self, step: int, group: Group) -> Group:
        """Return the group as this step trains on it."""
        settings = self._settings(group[0])
        if not settings.changes:
            return group
        changes = settings.changes - falsifying_changes(group)
        # NumPy promises never to change RandomState's stream.
        random = np.random.RandomState([self.config.seed, step, group[0].number])
        sides = (side for sample in group for side in (sample, sample.rejected) if side)
        keys = dict.fromkeys(media.key for side in sides for media in side.media)
        draws = {key: _draw(settings, changes, random) for key in keys}

        def with_draws(sample: Sample) -> Sample:
            media = tuple(medium._replace(augmentation=draws[medium.key]) for medium in sample.media)
            return replace(sample, media=media, rejected=sample.rejected and with_draws(sample.rejected))

        return tuple(map(with_draws, group))

    def describe(self) -> list[str]:
        """Say for how many samples a change is left out, since it could make their answers false."""
        if not self.config.augments:
            return []
        samples = list(self.dataset.up_to(_DESCRIBED_SAMPLES))
        words: dict[str, Counter[str]] = defaultdict(Counter)
        for sample in samples:
            for change, word in falsifying_words(sample).items():
                if change in self._settings(sample).changes:
                    words[change][word] += 1
        return [
            f"video.augment.{change} is left out for {counts.total():,} of {pluralize(len(samples), 'sample')} looked "
            f"at, whose text it could make false, as it has {counts.most_common(1)[0][0][:40]!r}."
            for change, counts in sorted(words.items())
        ]

    def _settings(self, sample: Sample) -> AugmentConfig:
        own = self.dataset.source_of(sample.number).video.augment
        return self.config.video.augment if own is None else own


def _draw(settings: AugmentConfig, changes: set[str], random: np.random.RandomState) -> Augmentation | None:
    area, top, left, flip, shift, *colour = random.random_sample(8).tolist()
    drawn = Augmentation()
    if "crop" in changes:
        drawn = drawn._replace(side=(settings.crop + area * (1 - settings.crop)) ** 0.5, top=top, left=left)
    if "flip" in changes:
        drawn = drawn._replace(flip=flip < 0.5)
    if "colour" in changes:
        brightness, contrast, saturation = (1 + settings.colour * (2 * share - 1) for share in colour)
        drawn = drawn._replace(brightness=brightness, contrast=contrast, saturation=saturation)
    if "time" in changes:
        drawn = drawn._replace(shift=shift - 0.5)
    return drawn if changes else None
