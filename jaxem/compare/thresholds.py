"""Every number that can change what `compare` answers, and why it has its value.

A *step* is about one standard error of a free coordinate, and slopes are per step. The *size* of
an objective is its magnitude plus the number of observations.
"""

# The objective

IMPOSSIBLE = -1e200  # Stands for log 0 in sums, where a true -inf would turn gradients into NaN.
IMPOSSIBLE_TOTAL = IMPOSSIBLE / 1e50  # A lower total holds a log 0, even one with a tiny weight.
SAME = 1e-9  # Log densities this close, absolutely or relatively, differ only by rounding.
FLOAT32_ROUNDING = 1e-5  # A value this near a support with no interior was rounded off it.
FLOAT32_ERROR = 1e-5  # Of the size: a float32 fit's sums resolve no smaller mismatch or gain.
FLOAT64_ERROR = 2e-7  # Of the size: float32 constants still round each density by about 1e-7.

# What can be checked

MAX_ORDER = 4  # How far back a chain may look; each step multiplies its table by the states.
MAX_TABLE_ENTRIES = 2**26  # Half a gibibyte of float64 for one site, before any gradient.
MAX_COORDINATES = 1000  # Each ascent builds Hessians, and NUTS would take hours beyond this.
MAX_OPENING_STEPS = 8  # A carry that takes longer to reach its final form may never reach one.

# Free coordinates and their units

EDGE = 30.0  # Stands for a boundary: far enough to change nothing, near enough to stay finite.
INTERIOR = 3.0  # Within this, a bounded parameter is not so near a boundary as to hide a read.
TIE_BREAK = 0.1  # A relative move that breaks ties and zeros, but keeps the density finite.
LONGEST_TURN = 1.0  # In radians: an angle's step, if longer, could come full circle.
STEP_CHANGE = 0.5  # One standard error from its top, a parabola has fallen by this much.
MAX_LOG2_MOVE = 60.0  # Moves from 2**-60 to 2**60 are searched, so that no unit is assumed.
STEP_HALVINGS = 8  # Bisections that find a step to within 40%, which is enough for a unit.
FINE_HALVINGS = 20  # A move back from a boundary must land where the coordinate starts to matter.
RUN_OFF = 5.0  # A log or a logit beyond this may have run off to a boundary.
FLAT_CHANGE = 0.05  # It has, if moving further out changes the objective by no more than this.
DIFFERENCE = 1e-3  # In steps, for curvature: well within a parabola, and well above rounding.
MIN_CURVATURE = 1e-6  # Along a flatter line the error is 1,000 steps: it is not identified.

# Gradient ascent

MIN_GAIN = 1e-3  # A smaller rise of the objective moves no estimate by 5% of its standard error.
FLOAT64_GAIN = 1e-9  # Of the size: on large data, a smaller rise is no fault of a float64 fit.
LEVEL_SLOPE = 1e-3  # A fit this level that can still be bettered is a saddle, not an early stop.
SETTLED_SLOPE = 0.02  # An ascent that ends this level, in units found there, is at a maximum.
SETTLING_ROUNDS = 2  # One still steep after a further climb in new units is rising without end.
NUM_NEAR_STARTS = 3  # A random move almost surely leaves a saddle, so a few are enough.
NEAR_STEPS = 0.3  # How far they lie: off a saddle, but still on the fit's own hill.
THINNING = 4  # Successive draws are alike, so only every fourth is scored as a start.
LBFGS = {"maxiter": 1000, "maxfun": 2000, "maxcor": 30, "ftol": 1e-14, "gtol": 1e-6}
"""Tolerances far below `MIN_GAIN`, and limits that end an ascent with no maximum."""

# Random points, and NUTS

POSTERIOR_STEPS = 1.0  # A point this far from the fit is like a draw, with no coincidences.
MAX_RETREATS = 30  # Halvings of a move with no finite density; the last is all but no move.
JOINT_ERRORS = 3.0  # The plausible region spans at least so many joint standard errors.
PRIOR_WIDTH = 3.0  # In spreads of that region: weak, but it keeps an empty component in reach.
ACCEPTANCES = (0.9, 0.99)  # The slow second target is used only if the first diverges.
WARMUP_PER_COORDINATE = 20  # With fewer warm-up steps, a dense mass matrix is mostly noise.
NO_SPREAD = 1e-14  # Draws this alike, relatively, are of an entry that its constraint fixes.
MAX_DIVERGENT = 0.01  # With a larger share of divergences, the draws may miss part of the mass.
MAX_R_HAT = 1.05  # The customary limit, above which chains have not mixed.
MIN_EFFECTIVE_SIZE = 100  # With fewer, a mean is uncertain by over a tenth of its deviation.
MAX_DISTANCE = 4.0  # In posterior standard deviations: a mode further off is outside the mass.
