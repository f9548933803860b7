"""Which examples each step trains on, and how its images are moved."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fedmq_client.interfaces import PrivateSteps, examples_per_round
from fedmq_shared.protocol.messages import ImageAugment, TrainConfig
from fedmq_shared.tensors.packing import Array
from fedmq_shared.torch.notices import warn_once

MAX_SHIFT = 0.1  # as a share of a side
_MAX_SHUFFLED_ROWS = 2**22  # drawn ahead, so that memory does not grow with the epochs

Uniform = Callable[[int], Array]  # gives that many random numbers between 0 and 1


def batches(examples: int, config: TrainConfig, rng: np.random.Generator) -> Iterator[Array]:
    """Shuffled batches of nearly equal size, so that no last one is too small for BatchNorm."""
    wanted = examples_per_round(examples, config)
    block = math.ceil(_MAX_SHUFFLED_ROWS / examples) * examples  # whole passes
    for start in range(0, wanted, block):
        total = max(2, min(block, wanted - start))
        passes = [rng.permutation(examples) for _ in range(math.ceil(total / examples))]
        count = math.ceil(total / config.batch_size)
        if config.batch_size > 1:
            count = min(count, total // 2)
        yield from np.array_split(np.concatenate(passes)[:total], count)


def poisson_batches(examples: int, plan: PrivateSteps, uniform: Uniform) -> Iterator[Array]:
    """DP-SGD's batches, which each example joins by the toss of a coin. One may be empty."""
    for _ in range(plan.steps):
        yield np.flatnonzero(uniform(examples) < plan.sample_rate)


def uniform_from(random_bytes: Callable[[int], bytes]) -> Uniform:
    """Numbers of 52 bits each, which are never 0 or 1."""

    def uniform(count: int) -> Array:
        bits = np.frombuffer(random_bytes(8 * count), np.uint64) >> np.uint64(12)
        return (bits + 0.5) / 2.0**52

    return uniform


def can_move(images: tuple[int, ...], labels: Iterable[tuple[int, ...]]) -> bool:
    """Whether inputs and labels of these shapes can be shifted together. If not, it says why."""
    if len(images) != 4:
        warn_once("image_augment is off: the inputs are not images of channels × height × width.")
        return False
    if any(len(shape) > 2 and shape[-2:] != images[-2:] for shape in labels):
        warn_once("image_augment is off: labels of another size cannot move with their images.")
        return False
    return True


def moved_pixels(shape: tuple[int, ...], how: ImageAugment, rng: np.random.Generator) -> Array:
    """For a batch of images, the pixel that each pixel is taken from: count × 1 × (height·width).

    Each image is shifted, and perhaps mirrored, on its own. Its edge is repeated to fill the gap.
    """
    count, _, height, width = shape
    rows, columns = (_shifted_indices(side, count, rng) for side in (height, width))
    if how == "flip-shift":
        columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    places: Array = rows[:, :, None] * width + columns[:, None, :]
    return places.reshape(count, 1, -1)


def _shifted_indices(side: int, count: int, rng: np.random.Generator) -> Array:
    reach = max(1, int(side * MAX_SHIFT))
    return (np.arange(side) + rng.integers(-reach, reach + 1, (count, 1))).clip(0, side - 1)
