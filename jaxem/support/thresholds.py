"""Every threshold of the engine that can change an answer, with its reason.

Those that only change how long a job takes stand beside their code. `compare` keeps its own.
"""

from typing import NamedTuple

from jaxem.support.arrays import epsilon


class Epsilons(NamedTuple):
    """A threshold that follows the precision in force. Call it for its value."""

    times: float = 1.0
    power: float = 1.0

    def __call__(self) -> float:
        return self.times * epsilon() ** self.power


# Keeping a step
ROUNDING_MARGIN = 8  # errors are estimated to first order, so allow this many times as much
DENSITY_MARGIN = 4  # the same for a density's own error, which is nearer to a bound
COLLAPSE_FALL = 1.0  # an EM step that loses more than this has lost its digits, not collapsed

# Acceleration
MEMORY = 10  # the steps that L-BFGS remembers; the customary number
LOCAL_GAIN = 0.05  # per observation; a step that gains more says nothing of the local curvature
STRETCH = 3  # how fast EM's step is lengthened while the objective curves upwards
SHORTENING = 4  # by what factor a rejected trial, or a bracket around a kink, shrinks
SHORTEST_LEAP = 0.1  # a leap that fails at less than this share of its length is given up
LONGEST_LOG_MOVE = 3  # no move changes a gap more than 20-fold, as far as a quadratic holds

# Stopping
UNRESOLVED_GAIN = Epsilons(power=1 / 3)  # the share of the objective's error that slopes resolve
NEAR_EDGE = 1e-2  # a coordinate this near its edge may hide a gain: a probability below 1e-4
GROWTH = 1e-3  # it is growing if an EM step adds this share of it,
GROWTH_ROUNDING = Epsilons(power=0.3)  # and more than rounding could
LIFT_FACTOR, LEAST_LIFT = 3, 1e-4  # it is then moved by this multiple of itself, or this much
MAX_LIFTS = 12  # more than it takes to lift a probability from the least lift to 1
LEAVING_MOVE = 0.1  # a logarithm that rises by this much a step is still leaving its edge
MOST_IDLE = 100  # Newton steps on the rows that gain nothing for so many passes have stalled
UNREACHED_GAIN, UNREACHED_MARGIN = 1e-6, 1e3  # a gain that Newton missed matters above these
LOST_DIGITS = Epsilons(power=0.4)  # a density's error per observation that voids convergence
LOST_SHARE = 1e-4  # so does an error of this share of the objective, which is its fifth digit
UNBOUNDED_SLOPE = 1e-3  # a gain of this much for each e-fold nearer to an edge has no end,
BOUNDED_SLOPE = 100  # unless each observation's slope, up to this size, accounts for it

# The search
MOST_LANES, FEWEST_LANES = 16, 4  # starts or moves to a round; the fewest still try each kind
SAMPLE_LANES = 12  # the most on a subsample, whose close calls get a second search
ROUND_WORK = 8e7  # numbers in one pass of all lanes, about a twelfth of a second
MOST_START_ROUNDS = 4  # by default; moves are the better use of any further rounds
AGREEMENT, AGREEING_SHARE = 4, 0.25  # if these reach the best, an idle round a latent ends it
LEAST_PATIENCE, USUAL_PATIENCE = 12, 80  # otherwise, so many starts and moves without gain do,
SEARCH_WORK = 2e8  # as many as compute this many numbers in one pass of each
REPAIRED_PATIENCE = 3  # times as many, up to the usual, if no start reached the best
MOST_PATIENCE = 256  # more than usual, to try each swap between latents
SECOND_PATIENCE = 32  # the most on each side, where a subsample hands a close call to all the data
MOST_MOVES = 16  # times the patience: a bound on the time, whatever they gain
CLEAR_MARGIN, CLEAR_COST = 10, 10  # a cluster is plain by these log odds a row, and chance gains
LEAST_GAIN = 0.01  # a smaller one is creeping along a ridge, and no other optimum
FIRST_STAGE = 5  # steps before any run is dropped
CATCH_UP = 10  # a run may yet gain this many times what the last third of its steps did
CATCH_UP_ON_AGREEMENT = 1  # the same against a best that many starts reached, for one stage only
FINISHERS = 4  # however long a race lasts, it has room for this many runs
FINISH_STEPS = 200  # a run that needs more is on a ridge, and is ranked where it stands
FINISH_WORK, FEWEST_FINISH_STEPS = 4e8, 20  # fewer steps where they compute more numbers than this
SAME_VALUE = 1e-4  # starts that end this close reached the same optimum
SEARCH_TOL = 1e-6  # well inside that
SEEDING_STEPS, SEEDING_TOL = 100, 0.1  # numerical parameters need only roughly fit their seed
SUBSAMPLE = 2048  # rows for the race, which place a component of 5% to a tenth of its spread
ROWS_PER_PARAMETER = 10  # more rows for a larger model, by the usual rule of thumb
ROWS_PER_VALUE = 100  # and for a latent of many values, some of which will be rare
LONG_ROWS_AS_ONE = 16  # rows in long format that count as one, as the columns of a wide row do
RAGGED_SAMPLE = 4  # times the subsample, in place of all the data where most steps are padding
WINDOW = 64  # consecutive steps taken from a long chain, and the fewest sequences taken
BATCH_ROWS, BATCH_ENTRIES = (4096, 65_536), 2**23  # held for the search, of all the batches
CHANCE_GAIN = 8  # what noise lets a component gain, besides 1 for each of its parameters
SAMPLE_NOISE = 2.5  # times that: a lead on a subsample that all the data could overturn
POWER_STEPS = 4  # enough to find the axis through two clusters that are apart
CUT_BINS, LEAST_SIDE = 32, 3.5  # cuts tried within 4 deviations; the rows that each side needs
SURE_MARGIN = 80  # log odds beyond this underflow in float32
MERGED_SHARE = 0.1  # of what a merge costs at first, the share that may be left after a refit
MOST_MOVED_VALUES = 1024  # a move tabulates pairs of values; a larger latent is only drawn afresh
MOST_SHAKEN = 0.5  # the greatest share of the labels that a shake changes
CANDIDATES, K_MEANS_STEPS = 4, 10  # for careful k-means: draws for each centre, and refinements
FEW_CENTRES, CENTRE_ROUNDS = 10, 4  # more than a few are merged from this many times as many
MAX_WHITENED = 64  # wider features are not whitened, since their covariance is too noisy
MOST_LEVELS = 64  # features for one categorical value; more levels share them
FLAT_FEATURE = Epsilons(1e4)  # a direction with less variance than this is rounding error
SEED_LEAK = 0.002  # responsibility outside a seed, so that no small cluster starts collapsed
SHARP_LEAK = 1e-9  # the same for moves and careful seeds, which it would blur
LEVELS_LEAK = 0.2  # the same where the data are categories; it doubles the success on raters
JITTER = 0.01  # noise on numerical coordinates: enough to break a tie, too little to mislead
ALIKE = 1e-9  # parameters are tested for a saddle only if two of their slices are this alike
TWINS = Epsilons(64)  # components whose total densities are this alike are identical

# Starting and given values
NUDGE = 1e-6  # the probability given to an outcome that a start rules out, which EM cannot leave
GAP = 1e-2  # how far any other start on an edge is moved from it
GIVEN_ROUNDING = 1e-6  # by what share a given value may miss its constraint, as from float32
SIMPLEX_SLACK = 1e-4  # the same for a sum of probabilities, which people type with few digits
SYMMETRY_SLACK = 1e-5  # the same for the symmetry of a matrix, as in NumPyro
INTERVAL_SLACK = 1e-12  # the same beside an end at 0, as a share of the interval
LEAST_GAP = Epsilons(64)  # the least relative gap to a bound that rounding leaves open
EDGE_MARGIN = Epsilons(8, 0.5)  # Newton starts this far inside an edge, where slopes vanish
BELOW_CERTAIN = Epsilons(power=0.85)  # a probability stays this far from 1 if it can fail

# Reading a program
SAME_ENTRY = Epsilons(16)  # an argument this near a parameter's entry is that entry, up to a power
PROBE_SIZE = 1e-9  # that is tested on values so small that any offset shows beside them
LOG_ZERO_SHARE = 1e-6  # a log density is still log 0 after a weight as small as this

# Newton's method
MOST_NEWTON = 4096  # values in one step; its eigenvectors take about ten seconds at this size
MOST_NEWTON_IN_LAYERS = 256  # in a network; its curvature costs as many passes, and holds briefly
MAX_ITERATIONS = 200  # on statistics, where a few are the rule; the next M-step goes on from there
NO_CURVATURE = Epsilons(64)  # curvature below this, beside a unit diagonal or the slope, is none
NEARLY_DEPENDENT = Epsilons(700, 0.72)  # covariates within 4e-9 (float32: 7e-3) can hide a gain,
EXACTLY_DEPENDENT = Epsilons(32)  # unless they are so near that only rounding parts them
DEPENDENT_FOR_GRADIENT = 1e-3  # the same without Newton: it hides `tol` over its square
OUTWARD_MOVE = 0.25  # a coordinate whose Newton move goes this far outwards may be running off
NEGLIGIBLE_GAIN = Epsilons(power=1.5)  # per observation; at this gain the parameters have settled

# Collapse
VARIANCE_FLOOR = 256  # a variance within this factor of its rows' rounding error has collapsed
SINGULAR = Epsilons(512)  # so has one with this share left, given the other columns
SCATTER_ERROR = Epsilons(64)  # the relative error of a scatter, which is added to its diagonal
CANCELLED = Epsilons(power=0.25)  # so has a density whose terms cancel to this error per row
OVERFLOW_POWER = 0.25  # or whose natural parameters pass this power of the largest float,
SPIKE_WIDTH = Epsilons(4096)  # or one that varies within this relative distance of a value,
SPIKE_SHARE = 1e-3  # for this much responsibility
TOLERATED_OPTIMISM = 2  # times its parameters; a component that overstates more pays the excess
SAME_LABEL = Epsilons(power=0.5)  # a ratio of slopes this near a component's number is that number

# Fast forms of a pass
MOST_CANCELLATION = Epsilons(power=-0.38)  # in float64, six of sixteen digits may be lost
UNDERFLOW_POWER = 0.3  # of the least float; a product of three numbers above it cannot underflow
PIECES_AGREE = Epsilons(power=0.75)  # how closely the pieces of a long chain must join
SAME_IN_BATCHES = 1e-12  # relative; what the batches share may differ by rounding and no more

# Errors
MOST_COORDINATES = 5000  # for errors, derivatives and ranks, whose matrices then take 200 MB each
MOST_SUMMARISED = 1000  # for a summary to work those out unasked
OFF_OPTIMUM = 1e-2  # the most that Newton may gain at an optimum: 0.14 standard errors
BOUNDARY = 1e-6  # a probability this close to 0 or 1 has no standard error
IDLE_SHARE = 1e-4  # a probability this close to 1 has a slope of mostly rounding, so is not moved
PROBE = 0.05  # in standard errors: near enough for a parabola, and its fall is far above rounding
PROBE_ROUNDING = Epsilons(64)  # in float32 it goes further, to fall by this share of the objective
PROBE_PER_GAIN = 50  # times the gain left, its squared length; a ridge shows from 8, a tail from 18
LEAST_FALL, MOST_FALL = 0.2, 1.5  # of the predicted; a straight ridge has 0, a curved one far more
NO_INFORMATION = Epsilons(power=0.75)  # rounding, once the curvature's range is cut to its root
NEGLIGIBLE_SHARE = 0.1  # a part of an error this small changes the whole by 0.5%
SETTLED, SETTLED_TOLS = 1e-8, 1e3  # a derivative needs the gain left to be within this and `tol`s
JUMP_REACH, JUMP_STEPS = 2, 32  # in standard errors, and in steps: where jumps are looked for
JUMP = 0.05  # jumps that add up to less than this move an interval's end by about 1%
SAME_DENSITY = 1e-2  # relative; telling such components apart would take some 1e8 rows
COMMON_TO_TWINS = 1e-3  # an entry that parts twins this much less than another is common to both

# Estimates at infinity
RUNAWAY = 10  # an entry that drifts by fewer of its errors, were all others known, only follows
LOOSE_DRIFT = 0.5  # as does one that drifts by this share of its error, as after a loose `tol`
PLATEAU_LENGTHS = (
    1,
    4,
    16,
    64,
)  # of a move, in multiples of one that doubles the values
PLATEAU_FALL = 0.5  # what the objective loses at a standard error; one separated row loses log 2
PLATEAU_LEVEL = 0.05  # small beside that, yet above a density's error at a vast `df`
NO_COUNT = 1e-4  # an outcome that is expected less often than this, in all the data, never occurs

# Counting parameters
NO_RANK = Epsilons(power=0.75)  # columns this near to dependent are so; a cubic in 5 years is 5e-11
FAINT_RANK = 50  # after a direction within this factor of that, the next may be lost in rounding
NOISE_MARGIN = 4  # so are columns within this many times their measured rounding error
ROUNDING_MOVE = Epsilons(4)  # that is measured by a move which changes little but the rounding
