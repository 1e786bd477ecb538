"""Every threshold of the tuner, with its reason. Times are in seconds unless a name says otherwise."""

from typing import NamedTuple


class StoppingRule(NamedTuple):
    """A comparison ends once the speed-up is clearly on one side of `bar`, or at a limit."""

    bar: float
    turn_seconds: float
    rounds: int
    seconds: float


# Comparisons. What is favoured need only do no harm, and the rest must gain more than two processes differ by.
FOR_A_CUTOUT = StoppingRule(bar=1.03, turn_seconds=0.002, rounds=45, seconds=0.6)
FOR_THE_FAVOURED = StoppingRule(bar=0.98, turn_seconds=0.015, rounds=31, seconds=1.2)
FOR_A_CHALLENGER = FOR_THE_FAVOURED._replace(bar=1.05)
FOR_A_CLOSE_RACE = StoppingRule(bar=1.015, turn_seconds=0.02, rounds=61, seconds=3.0)  # where there is time
OBVIOUS, OBVIOUS_AT_ONCE = 1.3, 4.0  # ratios that end one before there is an interval, and after one long call
FEWEST_ROUNDS, ROUNDS_FOR_AN_INTERVAL, ROUNDS_FOR_A_HINT = 3, 7, 15  # with 7, the sign test can reach 95%
LONG_CALL = 0.1  # noise matters little in one, and repeating it costs much
LEAST_GAIN = 1.02  # of the winner; one that only ties may lose on other inputs
BUSY_SHARE = 0.25  # of our processors' time, taken by other processes, from which timings are in doubt
SHORTEST_WATCH, LONGEST_MEMORY = 0.4, 5.0  # of that load: the system counts in ticks of 10 ms, and loads change
GAIN_ON_A_BUSY_MACHINE = 1.5  # of a cut-out
PROVISIONAL_SECONDS = 3600  # for so long, a decision stands that a busy or a full machine shaped

# Priors: the chance that the whole program is no slower with a change.
PRIOR_IF_MEASURED, PRIOR_IF_PREDICTED, PRIOR_IF_IN_DOUBT = 0.99, 0.98, 0.25
EVEN_CHANCE = 0.5  # above it, a change is in the first candidate; a half of a failed bundle has this chance too

# Deadlines, from the start. A move's value is its share of the time, times its chance.
BRIEFLY, AT_LENGTH = 9.0, 26.0  # a first call then takes about 30 s more at most, unless XLA itself compiles slowly
LEAST_VALUE, LARGE_VALUE = 0.025, 0.15  # for those two
FOR_CUTOUTS, FOR_LARGE_CUTOUTS = 2.0, 6.0
FOR_COMPILING, FOR_A_RUN = 20.0, 4.0  # of the input; past them, there is no time for a second program
PATIENCE = {"cpu": 1, "gpu": 2.5}  # times the deadlines of a search; on a GPU, XLA autotunes while it compiles
PATIENCE_BESIDE_A_JOB, RACE_BESIDE_A_JOB = 10, 0.5  # the job goes first, and waits for no longer at a time
CUTOUTS_BESIDE_A_JOB = 0.1  # of what it may cost; the job waits even while they compile
DRAWN_BYTES_PER_SECOND = 1e8  # of made-up arguments, which is not the run's own time

# What is worth timing.
LEAST_NANOSECONDS = 3e4  # of a program; a call itself takes about as long
# Shares of a cut-out. A small change often acts through fusions far from it, so the whole program judges it better.
LEAST_SHARE, LEAST_SHARE_BEFORE_A_RACE, LARGE_SHARE = 0.002, 0.025, 0.08
NEAR_IN_SIZE = 4  # times the time of a shape, within which its prospects and its winner are likely to be another's
MOST_NODES, MOST_BYTES = 20_000, 1 << 28  # of a program's constants or a cut-out's values; more is too slow to handle
HEAD_START_NODES = 300  # from here on, the input takes long enough to be compiled while the search runs
MOST_PROFILED_KERNELS = 20_000  # runs in a call; a longer trace takes too long to read
# Counting collectives takes two more compiles, on made-up devices.
MOST_DEVICES, MOST_PARTITIONED_NODES, FOR_PARTITIONING, SAVING_WORTH_PARTITIONING = 64, 10_000, 120, 0.05

# Cut-outs.
MOST_NEIGHBOURS = 48  # on each side, so that it compiles quickly
RARE = 8  # work that runs this many times less often than the rest is left out
LARGEST_INLINE = 64  # elements of a float constant; the values of a larger one should not tell layers apart
LONGEST_CUTOUT_NANOSECONDS = 1.5e8  # a slower one is scaled down
SHORTEST_HALVED = 64  # XLA treats a shorter axis differently, and no such number names an axis
FEWEST_TRIPS = 4  # of a looped one, over which the call's own cost is spread
LOOPED_BELOW_NANOSECONDS = 2e5  # a call's own cost would hide a shorter run; ten times that for a loop's body

# The cost model's word. Its premium on a new op is small or negative where a timing follows.
GENEROUS_PREMIUM, BOLD_PREMIUM = 1.02, 0.7
PREDICTED_GAIN, UNCHECKED_GAIN = 1.1, 2.0  # without a timed cut-out; and without a timed whole either
SAVING_BY_KERNELS = 0.25  # from this share on, they race first: XLA's cut-outs say little about what runs in them
SAVING_BY_UNTIMED_KERNELS = 0.7
OVERPRICING = 2.5  # of an input, and so of what rules gain, that is no cause for doubt
KERNEL_UNDERPRICING = 1.3  # against the prices for XLA, on whole programs
# The move after kernels that gained as much as XLA is predicted to. Its value falls with this power of their lead.
WORTH_OF_CUTOUTS, FALL_WITH_THE_LEAD = 0.1, 6
FEW_OPS, GAIN_BY_FUSING = 8, 1.4  # more new ops gain only if XLA fuses them as expected, where the model errs most

# Bounds against the input.
MEMORY_GROWTH, MEMORY_SLACK = 1.3, 32 << 20
LARGE_GAIN, MEMORY_GROWTH_FOR_LARGE_GAIN = 2.3, 2.0  # the gain should still be 2x on another run
COMPILE_GROWTH, COMPILE_SLACK = 2.6, 1.7  # a little inside the 3x plus 2 s that is promised
HARMLESS_OPS = 1500  # XLA takes up to a millisecond of compile time for each
SAME_ORDER = 4  # of two errors against float64
NUDGE, NUDGES = 2, 3  # last places, and tries, that show chaos; a difference of near equals moves in steps

# Ways in which the cost model tends to be wrong: a premium, the kinds of work that it misprices, and by how much.
MISPRICINGS: dict[str, tuple[float | None, tuple[str, ...], float]] = {
    "cost model": (None, (), 1),
    "bolder": (0.9, (), 1),
    "library kernels dearer": (
        1.0,
        ("convolution", "product", "multiply_add", "reduce", "window", "pooling", "scanned"),
        3,
    ),
    "fusions dearer": (None, ("arithmetic", "selection", "indexed", "strided", "padded", "spread"), 4),
    "short rows dearer": (1.0, ("scalar_", "narrow_", "short_row", "interleaved"), 5),
    "joins dearer": (None, ("branching",), 20),
    "transposes dearer": (1.0, ("transposed", "strided"), 4),
    "transposes cheaper": (1.0, ("transposed", "strided", "interleaved"), 0.25),
}


def likely_saving(predicted_speedup: float) -> float:
    """As a share of the time. A large prediction is partly error: measured gains follow this power of it."""
    return float(1 - max(1.0, predicted_speedup) ** -0.6)
