"""The variations that `probe` tries, the cheapest and likeliest first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from .clues import Clues
from .fields import FLOATS, IDS, MASKS, Axis, Given
from .variations import FIRST_PLAIN_ID, REAL_SHARES, Padding, Variation

# Lengths double up to here. Sound and long rows of features go to this many times their own.
DOUBLED_TO, TIMES_GIVEN = 1024, 4
# Further lengths that a model names are tried up to the first, if it has no more parameters than
# the second. One that the sides disagree on is tried up to the third, in a model of any size.
NAMED_TO, SMALL_MODEL, DISPUTED_TO = 4100, 20_000_000, 8200
# Long enough to pass most small windows and chunks, which padding may shift.
PADDED_LENGTH = 131
MAX_SPECIAL = 5
FACTORS = (0.9473, 0.05)
SCALES = (1 / 64, 8, 0)
# A table of positions may begin with so many unused rows.
OFFSET = 2


def plan(given: Given, clues: Clues) -> list[Variation]:
    rows = max(len(REAL_SHARES), given.rows + 1) if given.rows else 1
    parts = [
        _ids(given, clues),
        [Variation(rows)] * (rows > 1) + [Variation()] * (given.rows > 1),
        _padded(given, clues, rows, long=False),
        _values(given),
        _images(given),
        sorted(_lengths(given, clues), key=lambda each: each.sizes[0][1] / each.sizes[0][0].size),
        _padded(given, clues, rows, long=True),
    ]
    return [_in_rows(each, given) for each in dict.fromkeys(v for part in parts for v in part)]


def _in_rows(variation: Variation, given: Given) -> Variation:
    """A graph may have fixed its rows, so all but the longest inputs keep the given ones."""
    longer = any(size > axis.size for axis, size in variation.sizes)
    if variation.rows > 1 or variation == Variation() or longer or given.rows < 2:
        return variation
    return replace(variation, rows=given.rows, given_rows=given.rows)


def paddable(given: Given) -> list[Axis]:
    """With no mask among the inputs, the calls may make one from the ids."""
    masked = [axis for axis in given.axes if axis.having(*MASKS) or given.lengths_of(axis)]
    bare = [axis for axis in given.axes if axis.main.role == "tokens"][:1]
    return [axis for axis in masked or bare if given.is_batched(axis.main)]


def beyond_reach(given: Given, clues: Clues) -> list[str]:
    """The windows that no planned input passes."""
    longest = max((each.sizes[0][1] for each in _lengths(given, clues)), default=0)
    return [
        f"{length.name}={length.value:,}"
        for length in clues.lengths
        if length.value >= longest and length.window
        if given.having(*IDS)
    ]


def _ids(given: Given, clues: Clues) -> Iterator[Variation]:
    for field, vocabulary in clues.vocabularies.items():
        axis = next(axis for axis in given.axes if field in axis.places)
        room = max(1, axis.size - 2)
        for start in range(0, min(len(vocabulary.differing), 2 * room), room):
            ids = vocabulary.differing[start : start + room]
            yield Variation(ids=((field, ids),), why="their embeddings differ")
        # Where the padding's id is not known, it is likely one of the first two.
        first = range(0 if vocabulary.pads else 2, min(FIRST_PLAIN_ID, vocabulary.size))
        edges = [each for each in (vocabulary.size - 1, *first) if each not in vocabulary.pads]
        yield Variation(ids=((field, tuple(dict.fromkeys(edges))[:room]),))
        # One at a time, as a model may refuse one of them, such as an image's placeholder.
        named = [each for each in vocabulary.special if each not in edges[:room]]
        yield from (Variation(ids=((field, (each,)),)) for each in named[:MAX_SPECIAL])


def _padded(given: Given, clues: Clues, rows: int, *, long: bool) -> Iterator[Variation]:
    targets = [axis for axis in given.axes if axis.main.role == "target" and not long]
    targets = [a for a in targets if given.is_batched(a.main) and clues.vocabularies[a.main].pads]
    for axis in dict.fromkeys([*paddable(given), *targets]):
        tokens = axis.main.role in IDS
        masked = bool(axis.having(*MASKS))
        pads = clues.vocabularies[axis.main].pads if tokens else (0,)
        limits = [each.value - OFFSET for each in clues.lengths if each.limit]
        size = min([PADDED_LENGTH, *(n for n in limits if n > axis.size)]) if long else axis.size
        if size < 2 or (long and size <= axis.size):
            continue
        for filler in pads or ((0,) if masked else (0, 1)):
            sized = Variation(rows, ((axis, size),) * long)
            yield replace(sized, padding=Padding(axis, "right", filler))
            # Lengths say nothing of the side, and no library pads sound or a target on the left.
            if axis.main.role == "tokens" and (masked or not given.lengths_of(axis)):
                # A model that pools at its first end token would take the padding for it.
                plain = masked and filler in clues.vocabularies[axis.main].ends
                left = int(filler == 0) if plain else filler
                yield replace(sized, padding=Padding(axis, "left", left))


def _values(given: Given) -> Iterator[Variation]:
    yield Variation(draw=1)
    if given.having("types"):
        yield Variation(segments=True)
    yield from (Variation(numbers=factor) for factor in FACTORS if given.lone_numbers())
    if floats := given.having(*FLOATS):
        yield from (Variation(scale=scale) for scale in SCALES)
        yield Variation(silent=True)
        yield from [Variation(2, uneven=True)] * bool(given.rows)
        yield Variation(shift=float(f"{-2 * (floats[0].values.std() or 1):.2g}"))


def _images(given: Given) -> Iterator[Variation]:
    axes = [axis for axis in given.axes if axis.main.role == "image"]
    for high, wide in zip(axes[::2], axes[1::2]):
        h, w = high.size, wide.size
        sizes = [(h + 1, w + 1), (h, w + w // 2), (2 * h, w), (h // 2, w // 2), (h - 2, w + 3)]
        sizes += [(2 * h, 2 * w)] * (h * w <= DOUBLED_TO**2 // TIMES_GIVEN**3)
        yield from (Variation(sizes=((high, a), (wide, b))) for a, b in sizes if min(a, b) > 0)


def _lengths(given: Given, clues: Clues) -> Iterator[Variation]:
    for axis in (axis for axis in given.axes if axis.main.role != "image"):
        sound = axis.main.role == "waveform"
        longest = max(DOUBLED_TO, axis.size * (1 if axis.main.role in IDS else TIMES_GIVEN))
        short = (axis.size // 3, axis.size - 1) if sound else (1, 2)
        sizes = dict.fromkeys([*short, axis.size + 1, 2 * axis.size], "")
        size = 2 * axis.size
        while size < longest:  # odd, so that no chunk divides it
            size = min(2 * size, longest) + 1
            sizes[size] = ""
        for length in () if sound else clues.lengths:
            reach = NAMED_TO if clues.parameters <= SMALL_MODEL else longest
            if length.value <= (DISPUTED_TO if length.value in clues.disputed else reach):
                near = [length.value - OFFSET] * length.limit + [length.value]
                sizes |= {each: "" for each in near if each > axis.size}
                if length.value >= axis.size:
                    sizes[length.value + 1] = f"past {length.name}={length.value:,}"
        for size, why in sizes.items():
            if size > 0 and size != axis.size:
                yield Variation(sizes=((axis, size),), why=why)
