"""Every number that decides whether two values are the same, with its reason.

It also has those that several parts of the search share. A number that only guides one pairing or
one hypothesis, or that bounds work, stands beside the code that uses it.
"""

from __future__ import annotations

import math

from .tensors import roundoff

SINGLE = roundoff("float32")

# From noise to a limit. `limits/ladder.py` says which factor applies when.
FACTOR = 8  # correct code has reached 5 times the noise, and the faintest fault over 200
PERTURBED_FACTOR = 64  # moving the inputs by one ulp sees less of the noise than float64 does
ROUNDING_FACTOR = 256  # an honest but careless kernel, such as a DFT by matrix, loses this much
ULP_FACTOR = 3  # an ulp is some 3.5 times a rounding error, so this is near FACTOR times that
ULP_SHARE = 1 / ULP_FACTOR  # so the response to one ulp in rounded weights is this share noise
FOLDED_SHARE = 0.5  # rounded weights are a folded layer's whole error, and vary little about it
FELT_IN_HALF = 1 / 16  # of a 16-bit rounding: so much noise comes from 16 bits, not from float32
BOTH_ROUND = 2  # two 16-bit sides may round in opposite directions, so their noises add up
CEILING_ROUNDINGS = 32  # a 16-bit rerun that is further off than this computed something else
CHAOTIC = 0.5  # a row that another rounding moves by this share of its size has no digit to compare
MANY_ROWS = 16  # among fewer, a row that moves far is no exception, but much of the output
UNMEASURED = 1024  # roundings, taken for the noise where it could not be measured
FEW_ELEMENTS = 16  # with fewer, one run's noise may be small by luck
EXTRA_RUNS = 3  # so then there are this many
LUCK_FACTOR = 8  # or, where no more runs are made, the limit is this many times larger
LARGE_ANGLE = 8  # radians: float32 holds a larger one less well than FACTOR roundings of its sine
NOT_ROUNDING = 1e-3  # in float32, a relative error this large is not rounding
# At far positions, a lost window or scaling moves a row by more than this. So an error as large,
# which rounding may also explain, shows nothing either way.
FAR_FAULT = 1 / 16
# Rounding the inputs of a sum of n like terms costs sqrt(n) times less than rounding the sum, as a
# sound attention does to its scores. This is twice that, for heads of 256 channels.
HALF_FACTOR = 32
TYPICAL_ROUNDING = 0.5  # of the largest error of one rounding, which is the dtype's roundoff
COARSE_ANGLE_FACTOR = FACTOR / 2  # large angles in 16 bits are a fault, so half the usual will do
# An angle whose rounding can turn it by this many radians has lost more than its sine would.
COARSE_RADIANS = 1 / 32
# llama.cpp's table of GELU rounds its argument and its result. The gate's product adds nothing.
GGML_TABLE_ERROR = 2.0**-8
# Over float32's noise, for a stage that runs only float layers; far under a step of 8 bits (4e-3).
QUANTISED_CEILING = 1e-4

# Relative error allowed where nothing can be rerun. The wide types leave room for rounding to
# build up over a few layers. The 16-bit ones accumulate in float32, and have no digits to spare.
DERIVED_RTOL = {
    "float64": 2.0**-36,
    "complex128": 2.0**-36,
    "float32": 2.0**-16,
    "complex64": 2.0**-16,
    "float16": 2.0**-9,
    "bfloat16": 2.0**-6,
}
MAX_PYTHON_FLOATS = 1 << 16  # a longer float64 tensor is no list of float32's `.item()`s

# The scale to which an error is relative.
QUIET_ROW = 0.25  # a nearly silent row is judged on this share of the typical row's scale
SENTINEL = 9e3  # masks are written as -1e4 or less, and must not set the scale for real values
SENTINEL_GAP = 8  # a mask's fill stands this many times over every real value
SUMMED_FILLS = 16  # masks are added to one another, so fills come in small multiples
QUIET = 32  # an error in a slice this many times smaller than the rest hardly shows in the whole
STEADY = 4  # a slice of fewer elements is that small by chance too often
QUIET_ALONE = 1024  # so it must be this many times smaller

# Weights that differ.
# A weight that was rewritten has changed almost everywhere. Fewer changes than this are damage.
MOSTLY_CHANGED = 0.7
# A sum of two weights, a norm or a scaling rounds a few times, and libraries do it differently.
MADE_ROUNDINGS = 16
NEXT_VALUE = 3  # roundoffs: two neighbours in a dtype are up to 2 apart, and this leaves a margin
# Another way to compute a table of large angles moves this share of its rows. Damage moves a few.
WIDESPREAD = 1 / 8
SAME_WEIGHT = 0.5  # under another name, one with up to this share changed is still the counterpart

# A quantised weight, against the error that its own quantiser makes of the reference's.
SAME_QUANTISER = 0.25  # between the two results: ties may fall otherwise in 1 value of 200
OTHER_QUANTISER = 1.5  # an importance matrix has reached 1.3, and another release may differ too
# For a row's length, for its worst value, and for the part of the error that is a change of scale.
ROUNDED = (3, 3, 0.125)
# An importance matrix gives up the channels that matter little: 3.3, 30 and 0.34 were reached.
CALIBRATED = (8, math.inf, 0.75)
CHANCE_DEVIATIONS = 6  # rounding errors line up with a change of scale by so many, at most
SAME_ROW = 0.4  # squared relative distance: 2 for unrelated rows, and about 0.1 at two bits

# Gradients, whose terms may cancel.
LOOSE = 0.05  # a relative limit over this says little, so the two are also held to it in float64
VANISHED = 1e-5  # in float64 a true zero shrinks by 2^-29, and a small gradient stays
VANISHED_IN_FLOAT32 = 1e-2  # on a device with no float64, from float16, it shrinks by 2^-13
REDRAWN = 0.5  # two draws of pure noise differ by about 1.4 times their size
NOT_ZERO = 0.5  # a real gradient, against one that is zero, has a relative error of 1 or more

# Ties in a top-k, as shares of a row's largest score.
TIGHT_TIE = ROUNDING_FACTOR * SINGLE  # scores this close are tied in any arithmetic
ROUGH_TIE = 2  # roundings by which a router with rounded weights of its own is off

# Matching, by relative distance.
CERTAIN = 1e-5  # so close that there is no point in looking for a closer one
CLOSE = 1e-3  # one quantity: far over rounding, and far under a step along a residual stream
CLOSE_IN_HALF = 2e-2  # the same, with 16 bits on a side
PLAINLY_CLOSE = 1 / 100  # of either: the expected place is then taken, with no look at others
RELATED = 0.8  # further apart, two tensors have too little in common to show their layout
ALIKE = RELATED / 2  # so near, a tensor of a dump is a wrong copy of this one, wherever it stands
CLEARLY_NEARER = 4  # an unusual layout is believed only if it brings the values this much nearer
COLUMN_MATCH = 0.02  # of a column's length, for it to be another tensor's column
OWN_FILLING = 16  # padding that differs this much more than the rest follows another convention
SAME_ERROR = 1e-3  # two errors whose sizes are this close are one, carried on by an addition
SIZE_SLACK = 0.02  # between two modules' sizes: weight norm's gain is a small extra
EQUAL_BY_DESIGN = 0.5  # if a smaller share of bfloat16 matrices equal float16 ones, that is chance

# The rules of the search.
# A tensor with less error in the whole, each row and each element is hardly ever a fault.
WORTH_KEEPING = (2e-6, 4e-6, 2e-5)
NOTICEABLE = 1e-5  # an error this large is worth a backward pass, to see if it lies in padding
BEYOND_ROUNDING = 4096  # no rounding is this many times the reference's, so float64 is not tried
CORRECTED_FACTOR = 2 * FACTOR  # a tensor with an inherited error taken out is rounded once more
UNFELT = 1000  # an inner difference this many times the outputs' error has not reached them
ABSORBED = 30  # an error that later code makes up for falls by this much; a fault only fades
RELIEVED = 2  # a patch harmed the next place if leaving it out cuts that one's error by this much
# The errors of two faults add up, so one that falls to this share had no fault before it.
HARMED = 0.8
OTHER_EPSILON = 1e-3  # relative: an epsilon in float32 is far closer to its own decimal than this
MASK_FILL = 1e9  # no activation is this large
JUMP = 64  # rounding grows a few times over from one layer to the next, and never this much
ENOUGH_JUDGED = 0.9  # with less of its parameters judged, a pass says so in its first line

# Agreement by value. Two numbers are one if they lie this share of the outputs' error apart,
OF_THE_ERROR = 1 / 30
# but never more than rounding builds up to in float32, or less than a table in float32 leaves.
MOST_APART, LEAST_APART, LEAST_APART_IN_FLOAT64 = 3e-5, 4e-6, 1e-6
REPRODUCED = 0.99  # of a result's numbers, which the other side must have computed too
NEARLY_REPRODUCED = 0.97  # of a result that is pieced together from several of the other side's
BESIDE_PADDING = 0.6  # the same, where padded positions may rightly differ
MOSTLY_PADDING = 0.25  # the same, if the other side's own walk ends there. Chance finds fewer
NO_FALL = 0.8  # of its operand's share: a step that keeps this much has only another sample
NO_DRIFT = 0.25  # tolerances: the last results that agree are this close, if a fault parts the next
ALL_WRONG = 1.0  # a relative error. Another order of the values gives 1.4, and another sign 2
PLAINLY_APART = 100 * MOST_APART  # so large an error would show in every result that follows

# Causes.
CONFIRMING_GAIN = 4  # a repair must remove most of the error, not only push it under the limit
LIKELY_GAIN = 100  # one that removes this much and still fails has found a fault, of several
SAME_RESULT = 1e-5  # under a gross fault, two operations whose results are this close did one thing
SAME_FIT = 0.01  # numbers that are fitted on two inputs and lie this close are one repair
FAINT = 1e-3  # a fault this faint may pass for a factor: a wrong epsilon does, on even rows
# The runs that `probe` may make, unless it is told otherwise.
BUDGET = 300


def ceiling(precision: str) -> float:
    """Noise above this is not rounding: the rerun computed something else."""
    return max(NOT_ROUNDING, CEILING_ROUNDINGS * roundoff(precision))
