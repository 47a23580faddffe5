"""Every block size, threshold and cost estimate, each with its reason. Kernels and planners both read this table.

Any positive value gives right results, within the constraint that its comment names. A size that names a cache follows
from it. The others were chosen by timing `python -m benchmarks.commands.compare` on AMD EPYC (Zen 3, AVX2).
"""

from fastnorm._runtime.target import L2_BYTES

PAGE_BYTES = 4096  # also the distance of addresses that share a set of the first-level cache
HALF_L1_BYTES = 16 << 10


class Threads:
    CYCLES_PER_THREAD = 5000  # below this, a thread costs more to tell than it saves
    CYCLES_PER_GRAIN = 25_000  # claimed at once, so that claiming costs under 1%
    MOST_GRAINS = 16  # for each thread: enough to even out cores of different speeds
    SPINS = 4096  # about 0.1 ms: bridges the Python between two calls, and leaves the core to other pools soon after
    SPINS_PER_YIELD = 256  # on a busy machine, the thread that waits for this core may be our own caller
    CHILDREN = 4  # that one thread wakes and joins: 64 threads are then three cache misses deep
    WAKE_CYCLES = 200_000  # waking costs the caller microseconds, so this much work goes by before it does


class Memory:
    BYTES_PER_CYCLE = 20  # from the shared cache
    ALIGNED_VECTORS = 32  # the least that repay a partial store at each end


class Copies:
    PIECE = 2048  # elements of a strided row that are gathered at once, and stay in the first-level cache
    ALIGN = 256  # threads split elements at whole vectors, cache lines and mask bytes
    CYCLES_PER_ROW = 30  # to find it and to start its loop
    SIDE = 64  # of a transposed block: both sides move runs of cache lines, and it stays in the first-level cache
    ROWS_AHEAD = 8  # of a transposed block's output, whose stride defeats the CPU's own prefetcher
    SHORTEST_TRANSPOSED = 8  # axis: a shorter one is as fast one element at a time


class Elementwise:
    CYCLES_PER_10 = 15  # elements, of a formula with an exponential


class Fused:
    UNIT = 1024  # elements, for which the buffers of all operands stay in the first-level cache
    SHORT_ROW = 256  # shorter rows are taken several at a time, since finding one costs as much as copying it
    CYCLES_PER_ROW = 12  # that is copied to a buffer
    MOST_STEPS, MOST_INPUTS = 40, 8  # of one loop, which bound its compile time and its streams


class Dropout:
    CHANNELS = 1024  # whose words of the mask stay in the first-level cache
    FEW_CHANNELS, JOINED = 32, 8  # fewer are taken for several positions at once, to fill vectors


class Pool:
    TILE = 4  # vectors that share the loops over the taps, and still fit in registers with their winners; at least 2
    BLOCK = 2048  # results in a unit: the rows that overlapping windows share then stay in the first-level cache
    CHANNELS = 256  # in a unit, so that even one window has several
    WIDE = 6  # taps along the width, from which folding a window's vector beats gathering its taps lane by lane
    PREFETCHED_TILE_BYTES = 64 << 10  # of planes that are fetched while the tile before them is pooled
    BYTES_AHEAD = 1024  # within larger planes, to cover the latency of memory
    CYCLES_PER_TAP = 1  # of a vector


class Lines:
    CHAIN = 16  # the terms that a lane adds in the working type before its sum moves to float64
    UNROLL = 4  # independent sums, which hide an addition's latency
    LONGEST_IN_BAND = 256  # longer rows repay their own loops, and can stream
    PREFETCHED_BYTES = 10 << 10  # of a row in all arrays: fetching more ahead would push this one out of the cache
    PART, MOST_PARTS = 8192, 256  # of a row's sums: folding one costs about 1%, and the largest team has several each
    CYCLES_PER_ROUND = 12_000  # of a row: the least that repays the further launches of splitting it
    IDLE_PERCENT = 25  # of a team's time: if whole rows would waste more, they are split
    CYCLES_PER_UNIT = 60  # folding its sums, a division and a square root


class Norm:
    FORWARD_CYCLES_PER_10, BACKWARD_CYCLES_PER_10 = 4, 8  # elements
    LONGEST_IN_BACKWARD_BAND = 80  # its three sums for each row crowd the registers
    UNITS_PER_FLUSH = 32  # summed in the working type before they move to float64
    PART_LINES, PART_ELEMENTS = 8, 1 << 15  # the least that repay a part of dweight, once a call is worth many threads


class ChannelNorm:
    WIDTH = 512  # channels of a unit, whose tables stay in the first-level cache
    UNIT_ELEMENTS = 1 << 13  # with channels first: the least that repay a unit's merge, and fit that cache
    PART_ELEMENTS, PART_ROWS = 1 << 14, 128  # the least that repay a partial sum; rows count with channels last
    PART_MULTIPLE = 64  # of the positions of a part, so that only the last ends on a masked vector
    SUMMED_WIDTH = 256  # to which short rows of channels are joined, to fill vectors
    TABLE_BYTES = HALF_L1_BYTES  # of the coefficients of rows that are joined to repay aligning their stores
    JOINED_ROWS = 8  # the fewest that repay repeating a table
    PREFETCHED_LENGTH = 2048  # of a row of positions: the CPU's own prefetcher serves a longer one
    CYCLES_PER_CHANNEL = 20  # its frame, a square root and its coefficients


class Sums:
    MOST_PARTS = 64  # of any split sum: one for each core of a large machine
    TREE = 8  # terms added in the working type, at a third of the cost of float64; even
    STREAMS = 2  # stretches of a long row that are read side by side, which keeps more cache lines in flight
    PART_ELEMENTS, PART_ROWS = 1 << 15, 256  # the least that repay a partial sum
    SHORT = 32  # an innermost axis under this length does not fill vectors on its own
    SHORTEST_IN_BAND, LONGEST_IN_BAND = 5, 4096  # rows that are best summed a few side by side
    TINY = 24  # the longest row that is one tree of short vectors; a multiple of TREE
    FEW_ROWS = 24  # that are read side by side: more streams would defeat the prefetcher
    MANY_ROWS = 512  # of 16 elements or more: the fewest that repay joining them
    FOLDED = 256  # the width to which short rows are joined, to fill vectors
    BLOCK = 1024  # float64 sums that stay in the first-level cache
    CYCLES_PER_UNIT, CYCLES_PER_BAND = 50, 40  # folding and storing
    DIVIDE_FIRST = 8  # from this many copies of each element, a divided dy is small beside the result


class Gemm:
    DEPTH = 256  # a tile's rows of a then take 6 KiB, and rounding errors grow over no more terms than this
    UNROLL = 4  # of the micro-kernel, whose loop then costs under 5%; a power of two
    STRIP_TILES = 8  # of rows that are packed, multiplied and finished together, within the first-level cache
    # Of a block of b that many rows pass over. A CPU with a small second-level cache can stream it from the third.
    BLOCK_BYTES = L2_BYTES // 2 if L2_BYTES >= 1 << 20 else 1 << 20
    MANY_ROWS = 96  # fewer use a block of b before it leaves the second-level cache, and widen a weight in registers
    MOST_ROWS = 512  # for which sums in scratch stay in cache
    FEW_ROWS = 12  # up to two tiles, packing b costs more than it saves
    DIRECT_BYTES = 64 << 10  # of an operand that is read where it lies, since it stays in cache whatever its strides
    SPREAD_COLUMNS = 96  # the least that repay moving the rows of a to different cache sets
    # A large plain b is streamed past so few rows, this many of its own side by side: a power of two.
    STREAMED_ROWS, STREAMED_TERMS = 12, 4
    STREAMED_BYTES = HALF_L1_BYTES  # of the sums that it passes
    SHALLOW_DEPTH, SHALLOW_COLUMNS = 4, 64  # so few terms for such long rows only cost their stores
    ROWS_AHEAD, WEIGHT_ROWS_AHEAD = 8, 32  # of a panel, to cover the latency of the second-level cache and of memory
    LOOK_AHEAD_ROWS = 10  # from here, the arithmetic on one block lasts long enough to fetch the next from memory
    DOT_DEPTH = 2048  # the lanes split it further, so that each adds no more terms than DEPTH
    TURNED_DEPTH = 8  # the fewest vectors that repay folding a sum
    PART_DEPTH, PART_PRODUCTS = 512, 1 << 17  # the least that repay a part of split-K
    SPLIT_OUTPUT = 1 << 14  # a larger output has blocks enough for the threads
    # For each k, in multiply-adds: reading and packing an element, a unit, and one that starts a new run of memory.
    READ_COST, PACK_COST, UNIT_COST, ROW_COST = 2, 24, 16, 400
    SHORT_PRODUCTS = 1 << 24  # fewer take under 200 µs on two cores, and do not repay a wide search for their blocks
    BALANCE_PERCENT = 2  # of the time, to give for smaller units, which a faster core can take from a slower
    CYCLES_PER_ITEM = 30  # choosing its tiles


class Quantized:
    BLOCK = 96  # the most terms that share a scale of x, and so suffer from one outlier; a multiple of 32
    RESCALE_COST = 12  # of a block, in terms
    DEPTH = 4096  # of a depth block, whose tile of x stays in the first-level cache
    COLUMNS = 256  # of a unit, whose sums stay near that cache until the epilogue
    BYTES_AHEAD = 2048  # of a weight that one tile streams, to cover the latency of memory
    EXPANDED_ROWS = 12  # the fewest that repay unpacking a panel's codes into bytes
    EXPANDED_DEPTH = 512  # of such a panel, which stays in the first-level cache; a multiple of 32
    PRODUCTS_PER_CYCLE = 3  # vectors of them, counted as float32's lanes
    CYCLES_PER_DEQUANTIZED = 2  # vector of weights
    ROUNDED_PER_CYCLE = 2  # elements of x


class Integer:
    """Products of weights that came quantised."""

    LONGEST_LEG = 8  # in pieces: widening its sums then costs 3%
    STRIP_TILES, COLUMNS = 4, 256  # of a unit, whose sums stay in the first-level cache until the epilogue
    WEIGHT_BYTES = L2_BYTES // 2  # of a unit's columns, which the next strips find in that cache
    UNITS_PER_THREAD = 4  # so that a faster core can take some from a slower
    RANGE_PART = 4096  # the fewest elements that repay a least and a greatest of their own
    PRODUCTS_PER_CYCLE = 6  # vectors of them, counted as float32's lanes


class Recurrent:
    CYCLES_PER_GATE = 10  # for a vector of it, beside its product
    PAUSES = 16384  # about 0.4 ms beyond a step's time: a thread that is later than this has probably lost its core
    CYCLES_PER_PAUSE = 32  # the least that one takes


class Attention:
    FEW_QUERIES = 4  # more fill enough lanes of the flash kernel
    QUERIES, KEY_TILES = 32, 16  # of a flash block, whose scores stay in the first-level cache
    DECODED_KEYS = 128  # whose k and v take one pass through that cache; a multiple of 32
    SOFTMAX_COST = 30  # of a score, in multiply-adds
    CYCLES_PER_UNIT = 1000  # transposing its queries and its results
    ENOUGH_UNITS, PART_KEYS = 128, 512  # fewer blocks of queries split their keys, into parts that repay a merge
    # Of a block of the gradient. They are the depths of its products, whose right operands fit the first-level cache.
    BACKWARD_QUERIES, BACKWARD_KEY_TILES = 64, 12
    DIAGONAL_KEYS = 32  # of a block that the causal mask cuts: fewer waste less, but make a shallow product for dq
    BACKWARD_UNITS = 32  # fewer key heads split their queries into parts, each with its own dk and dv
    PART_BLOCKS, MOST_PARTS = 4, 4  # blocks of queries that repay such a part; parts for a head, which bound the memory
    UNITS_PER_THREAD = 4  # of the pass over keys: each packs all its queries again, but a causal mask makes them uneven
    ROPE_CYCLES_PER_ROW = 40  # finding it in four arrays


class Conv:
    SHEET = 384  # positions: enough tiles to spread the cost of fetching their weights
    FEW_THREADS = 8  # more repay trying smaller sheets, to give each as many boxes
    MOST_PLANES = 16  # of a box: its halo in depth is then small
    SLAB_BYTES = 1 << 20  # beyond this, a slab is read from the shared cache
    AHEAD = 6 << 10  # bytes of a slab whose input is on its way: enough to cover the latency of memory
    CHUNK = 72  # output channels whose sums stay in the second-level cache
    DEPTH = 192  # terms of one tile's sum: its weights and its patches then share the first-level cache
    REORDERED_TOGETHER = 4  # input channels that share the reading of a tap's entry
    # In cycles: a vector copied into a slab, written out or transformed; starting on a sheet; and placing a tap.
    COPY, WRITE, TRANSFORM, START, TAP = 4, 2, 4, 200, 60
    GATHER, SHUFFLE = 3, 2  # cycles for an element that is copied on its own, and for one of every other
    WEIGHTS, LOW_TILE = 2, 1  # in half vectors of a sheet: fetching its weights, and ending on a tile of one vector
    STRAGGLE_PERCENT = 40  # cores differ in speed, so a team also waits for this much of somebody's last unit
    WINOGRAD_POSITIONS = 256  # of a sample: fewer do not repay transforming the weight
    WINOGRAD_PERCENT = 110  # its products run slower than the direct ones, being shallower
    STRETCH = 64  # positions of a sheet that Winograd's method transforms at once, to stay in cache
    DOT_PERCENT = 120  # the time of a weight's gradient by dot products, over that by the micro-kernel
    DOT_LENGTH = 1024  # positions of a box whose rows of the small side stay in the first-level cache
    SMALL_CHANNELS = 64  # whose rows stay in the second
    PART_POSITIONS = 512  # each part of a weight's gradient writes a whole weight, which then costs under 2%
    PLANE_BLOCK = 2048  # outputs of a depthwise unit, whose sums stay in the first-level cache
    PLANE_ROWS, PLANE_STEP = 4, 10  # cycles of its tile: finding its rows, and the masked products of one step
    LONG_FILTER = 32  # taps along the width, beyond which a copy of the input for each would outgrow the caches


class ConvChannels:
    """Convolutions with vectors along the channels."""

    # Of a box's product: the fewest repay fetching the filter, and the most fill the cache.
    ROWS: tuple[int, ...] = 25, 50, 100, 200
    FEW_TERMS = 160  # of a light sum, such as a first layer's
    LIGHT_ROWS = *ROWS, 400, 800  # with so few products, copying the halo is much of the time
    LIGHT_WIDEST = 256  # of such a box: long rows are copied faster, and end on fewer low tiles
    EXPANDED_ROWS, EXPANDED_PLANES = (*LIGHT_ROWS, 1600), 8  # where the halo is computed again
    EXPANDED_BYTES = L2_BYTES // 2  # of such a slab
    EXPANDED_BYTES_PER_CYCLE = 32  # what reading its input, or a slab that outgrows the cache, adds to the arithmetic
    WIDEST = 64  # of a box with several rows, whose halo is then small on every side
    SUMS_BYTES = L2_BYTES // 4  # of a chunk's sums, or of its products in Winograd's method
    SLAB_WEIGHT = max(1, 2 * Conv.SLAB_BYTES // L2_BYTES)  # a slab of pixels is read again for every chunk
    MOST_COLUMNS = 128  # of a chunk: a block of the filter then takes a quarter of a small second-level cache
    SLIDING_COLUMNS = 512  # of a depthwise chunk that is read and written in place: long runs of memory are faster
    RUN = 24  # outputs of a product, the fewest that fill its tiles
    CROWDED_BYTES = 128  # pixels a multiple of this apart fall in too few sets of the first-level cache
    MOST_PHASES = 64  # along the width, whose sums are all kept at once
    MOST_SPAN = 1 << 20  # of the taps and the strides: beyond it a slab would be nearly all padding
    GRADIENT_DEPTH = 128  # positions of one tile's sum, each in a cache line of its own
    GRADIENT_POSITIONS = 256  # of a box, to spread the cost of loading and storing the sums
    # In cycles for a vector: copying it, transposing it, the epilogue, and one component of each transform.
    COPY, TURN, WRITE, TRANSFORM_IN, TRANSFORM_OUT, TRANSFORM_FILTER = 3, 7, 3, 4, 3, 8
    TURN_SUMS = 3  # cycles to transpose a vector of a direct product's sums, which are still in cache
    SEAM = 16  # cycles for a pixel whose channels two units write, and so share a cache line of
    ROW, TILE, UNIT = 50, 40, 500  # in cycles: starting on a row of pixels, on a tile, and on a unit
    PACKED_TERMS, TRANSFORMED_TERMS = 128, 4  # of a unit's panel, so that a narrow filter still occupies a large team
    FILTER_BYTES_PER_CYCLE = 8  # what streaming a filter adds to the arithmetic that it overlaps with
    STRAGGLE_PERCENT = 30  # of somebody's last unit, which the team waits for
    USUAL_BATCH = 4  # over which a filter's preparation is spread, since the method must not depend on the real one


class Indexing:
    CYCLES_PER_INDEX = 2  # checking it, or following it to an element in cache
    CYCLES_PER_UPDATE = 4  # finding a slice in two arrays, and reading before it writes
    STRIP_BYTES = 4096  # of a slice: the least that a thread takes, so that few cache lines are shared
    OWNED = 512  # neighbouring elements whose updates go to one thread, for the same reason; a power of two


class Folds:
    SHORT = 8  # an innermost axis under this length is slower than gathering along another
    PART_ELEMENTS, PART_ROWS = 1 << 15, 64  # the least that repay a partial result
    COLUMNS = 1024  # of a unit: shorter runs would defeat the prefetcher
    SEARCHED = 128  # elements whose best is found by vectors, and then searched for one by one
    ADJACENT = 64  # lines that a thread takes together, which fill whole vectors and cache lines
    CYCLES_PER_STEP = 3  # of a running result, each of which waits for the last
    CYCLES_PER_RANK = 100  # entering a heap and leaving it
    RANKS_PER_PART = 16  # times the wanted elements: a shorter part would keep too many of its own
