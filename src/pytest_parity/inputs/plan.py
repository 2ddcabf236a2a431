"""The variations that `probe` tries, the cheapest and likeliest first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..core.settings import Length
from .clues import Clues
from .fields import FLOATS, IDS, MASKS, Axis, Field, Given
from .variations import FIRST_PLAIN_ID, REAL_SHARES, Padding, Variation, Vocabulary

# Lengths double up to here. Sound and long rows of features go to this many times their own.
DOUBLED_TO = 1024
TIMES_GIVEN = 4
# Long inputs are slow. So a longer length that a model names is tried up to here, and only in a
# model of so many parameters or fewer.
NAMED_TO = 4100
SMALL_MODEL = 20_000_000
# One that the sides disagree on is tried up to here, in a model of any size.
DISPUTED_TO = 8200
# Long enough to pass most small windows and chunks, which padding may shift.
PADDED_LENGTH = 131
# An image is doubled in height and width only if it has no more pixels than this.
DOUBLED_PIXELS = 128 * 128
MAX_SPECIAL = 5
# For the lone numbers. The first gives a timestep a fraction, which a port may cut off.
FACTORS = (0.9473, 0.05)
# For the floats. Quiet ones reach a floor, as of a log spectrum, and loud ones a cap, as of ReLU6.
SCALES = (1 / 64, 8, 0)
# A table of positions may begin with so many unused rows.
OFFSET = 2


def plan(given: Given, clues: Clues) -> list[Variation]:
    rows = max(len(REAL_SHARES), given.rows + 1) if given.rows else 1
    variations = [
        *_ids(given, clues),
        *_batches(given, rows),
        *_padded(given, clues, rows),
        *_values(given),
        *_images(given),
        *sorted(_lengths(given, clues), key=_growth),
        *_padded_and_longer(given, clues, rows),
    ]
    return [_in_given_rows(variation, given) for variation in dict.fromkeys(variations)]


def paddable(given: Given) -> list[Axis]:
    """With no mask among the inputs, the calls may make one from the ids."""
    axes = [axis for axis in given.axes if axis.having(*MASKS) or given.lengths_of(axis)]
    if not axes:
        axes = [axis for axis in given.axes if axis.main.role == "tokens"][:1]
    return [axis for axis in axes if given.is_batched(axis.main)]


def beyond_reach(given: Given, clues: Clues) -> list[str]:
    """The windows that no planned input passes."""
    if not given.having(*IDS):
        return []
    sizes = (variation.sizes[0][1] for variation in _lengths(given, clues))
    longest = max(sizes, default=0)
    windows = [length for length in clues.lengths if length.window]
    return [_as_setting(window) for window in windows if window.value >= longest]


def _as_setting(length: Length) -> str:
    return f"{length.name}={length.value:,}"


def _growth(variation: Variation) -> float:
    axis, size = variation.sizes[0]
    return size / axis.size


def _in_given_rows(variation: Variation, given: Given) -> Variation:
    """A graph may have fixed its rows, so all but the longest inputs keep the given ones."""
    varies_rows = variation.rows > 1 or variation == Variation()
    is_longer = any(size > axis.size for axis, size in variation.sizes)
    if varies_rows or is_longer or given.rows < 2:
        return variation
    return replace(variation, rows=given.rows, given_rows=given.rows)


def _ids(given: Given, clues: Clues) -> Iterator[Variation]:
    for field, vocabulary in clues.vocabularies.items():
        axis = next(axis for axis in given.axes if field in axis.places)
        room = max(1, axis.size - 2)  # between the first token and the last
        yield from _ids_of(field, vocabulary, room)


def _ids_of(field: Field, vocabulary: Vocabulary, room: int) -> Iterator[Variation]:
    differing = vocabulary.differing[: 2 * room]
    for start in range(0, len(differing), room):
        ids = differing[start : start + room]
        yield Variation(ids=((field, ids),), why="their embeddings differ")
    edges = _edges(vocabulary)
    yield Variation(ids=((field, tuple(dict.fromkeys(edges))[:room]),))
    # One at a time, as a model may refuse one of them, such as an image's placeholder.
    untried = [token for token in vocabulary.special if token not in edges[:room]]
    for token in untried[:MAX_SPECIAL]:
        yield Variation(ids=((field, (token,)),))


def _edges(vocabulary: Vocabulary) -> list[int]:
    """The last id and the first few, but for the padding's."""
    # Where the padding's id is not known, it is likely one of the first two.
    lowest = 0 if vocabulary.pads else 2
    first_few = range(lowest, min(FIRST_PLAIN_ID, vocabulary.size))
    return [token for token in (vocabulary.size - 1, *first_few) if token not in vocabulary.pads]


def _batches(given: Given, rows: int) -> Iterator[Variation]:
    if rows > 1:
        yield Variation(rows)
    if given.rows > 1:
        yield Variation(rows=1)


def _padded(given: Given, clues: Clues, rows: int) -> Iterator[Variation]:
    axes = [*paddable(given), *_paddable_targets(given, clues)]
    for axis in dict.fromkeys(axes):
        if axis.size > 1:
            for padding in _paddings(axis, given, clues):
                yield Variation(rows, padding=padding)


def _paddable_targets(given: Given, clues: Clues) -> Iterator[Axis]:
    """A target needs no mask, if its padding's id is known."""
    for axis in given.axes:
        field = axis.main
        if field.role == "target" and given.is_batched(field) and clues.vocabularies[field].pads:
            yield axis


def _padded_and_longer(given: Given, clues: Clues, rows: int) -> Iterator[Variation]:
    limits = [length.value - OFFSET for length in clues.lengths if length.limit]
    for axis in paddable(given):
        size = min([PADDED_LENGTH, *(limit for limit in limits if limit > axis.size)])
        if size > axis.size:
            for padding in _paddings(axis, given, clues):
                yield Variation(rows, ((axis, size),), padding)


def _paddings(axis: Axis, given: Given, clues: Clues) -> Iterator[Padding]:
    if axis.main.role not in IDS:
        yield Padding(axis, "right", 0)
        return
    vocabulary = clues.vocabularies[axis.main]
    has_mask = bool(axis.having(*MASKS))
    # Under a mask any id will do. With none, the padding's id is likely one of the first two.
    guesses = (0,) if has_mask else (0, 1)
    # Lengths say nothing of the side, and no library pads sound or a target on the left.
    has_only_lengths = not has_mask and bool(given.lengths_of(axis))
    also_left = axis.main.role == "tokens" and not has_only_lengths
    for filler in vocabulary.pads or guesses:
        yield Padding(axis, "right", filler)
        if also_left:
            yield Padding(axis, "left", _not_an_end(filler, vocabulary) if has_mask else filler)


def _not_an_end(filler: int, vocabulary: Vocabulary) -> int:
    """A model that pools at its first end token would take padding on the left for it."""
    if filler not in vocabulary.ends:
        return filler
    return 1 if filler == 0 else 0


def _values(given: Given) -> Iterator[Variation]:
    yield Variation(draw=1)
    if given.having("types"):
        yield Variation(segments=True)
    if given.lone_numbers():
        for factor in FACTORS:
            yield Variation(numbers=factor)
    floats = given.having(*FLOATS)
    if not floats:
        return
    for scale in SCALES:
        yield Variation(scale=scale)
    yield Variation(silent=True)
    if given.rows:
        yield Variation(2, uneven=True)  # a port may take a peak over the batch, and not by row
    spread = floats[0].values.std() or 1
    yield Variation(shift=float(f"{-2 * spread:.2g}"))


def _images(given: Given) -> Iterator[Variation]:
    axes = [axis for axis in given.axes if axis.main.role == "image"]
    for high, wide in zip(axes[::2], axes[1::2]):
        for height, width in _image_sizes(high.size, wide.size):
            if height > 0 and width > 0:
                yield Variation(sizes=((high, height), (wide, width)))


def _image_sizes(height: int, width: int) -> Iterator[tuple[int, int]]:
    yield height + 1, width + 1  # an odd size shows which way a pool rounds
    yield height, width + width // 2
    yield 2 * height, width
    yield height // 2, width // 2
    yield height - 2, width + 3
    if height * width <= DOUBLED_PIXELS:
        yield 2 * height, 2 * width


def _lengths(given: Given, clues: Clues) -> Iterator[Variation]:
    for axis in given.axes:
        if axis.main.role == "image":
            continue
        reasons = dict.fromkeys(_usual_sizes(axis), "")
        if axis.main.role != "waveform":
            reasons.update(_named_sizes(axis, clues))
        for size, why in reasons.items():
            if size > 0 and size != axis.size:
                yield Variation(sizes=((axis, size),), why=why)


def _longest_usual(axis: Axis) -> int:
    times = 1 if axis.main.role in IDS else TIMES_GIVEN
    return max(DOUBLED_TO, times * axis.size)


def _usual_sizes(axis: Axis) -> Iterator[int]:
    """Two short ones, one more than was given, and then doubling."""
    if axis.main.role == "waveform":
        yield from (axis.size // 3, axis.size - 1)
    else:
        yield from (1, 2)
    yield axis.size + 1
    size, longest = 2 * axis.size, _longest_usual(axis)
    yield size
    while size < longest:
        size = min(2 * size, longest) + 1  # odd, so that no chunk divides it
        yield size


def _named_sizes(axis: Axis, clues: Clues) -> Iterator[tuple[int, str]]:
    """Up to and just past each length that a model names, with the reason to show."""
    reach = NAMED_TO if clues.parameters <= SMALL_MODEL else _longest_usual(axis)
    for length in clues.lengths:
        furthest = DISPUTED_TO if length.value in clues.disputed else reach
        if not axis.size <= length.value <= furthest:
            continue
        if length.limit and length.value - OFFSET > axis.size:
            yield length.value - OFFSET, ""
        if length.value > axis.size:
            yield length.value, ""
        yield length.value + 1, f"past {_as_setting(length)}"
