"""The causes that a diagnosis can name, each with its usual fix."""

from enum import Enum, unique
from typing import NamedTuple


@unique
class Cause(Enum):
    def __init__(self, phrase: str, fix: str) -> None:
        self.phrase, self.fix = phrase, fix

    @property
    def id(self) -> str:
        """The `cause_id` of a result. Baselines store it, so a member may be reworded but never renamed."""
        return self.name.lower()

    # What attention sees
    MASK_MISSING = "no causal mask", "Hide later keys on every path, with or without a padding mask or a cache."
    MASK_SHIFTED = "a causal mask that is shifted towards the future", "Keep tril(0), or hide triu(1)."
    MASK_ENDS = "a causal mask that ends at a fixed length", "Build the mask for the length of the call."
    FINITE_MASK = "a finite mask constant, which large scores outweigh", "Fill hidden scores with -inf or finfo.min."
    MASK_ADDED = "a boolean mask that is added to the scores", "Turn it into 0 and -inf first, or use masked_fill."
    MASK_ANCHORED = (
        "a causal mask anchored at the first key (is_causal=True on a warm cache)",
        "Shift the triangle by the cached length: tril(keys - queries).",
    )
    DIAGONAL_HIDDEN = "a mask that also hides the diagonal", "Keep tril(0), or hide triu(1)."
    PAST_HIDDEN = "a mask that hides earlier tokens", "Check the mask's polarity: libraries differ on what True means."
    WINDOW_SIZE = "a sliding window of the wrong size", "The spec's window W shows the keys with 0 <= query - key < W."
    WINDOW_LOST = "a sliding window that is not applied", "Apply it in the prefill and in cached steps alike."
    SPARSE_PATTERN = "a wrong block-sparse pattern", "Compare the local blocks and the stride with the spec."
    PREFIX_CAUSAL = "a prefix that is masked causally", "Let the prefix's tokens see one another."
    PADS_SEEN = "a padding mask that is not applied", "Hide pads on every path, for every row, and in the cache too."
    PADS_BY_ID = "a real token that is hidden for its id", "Given a mask, go by it alone: pads often share an id."
    EMPTY_ROW = "a pad that sees no key, whose softmax is NaN", "Let a pad see itself, or mask with finfo.min."
    DOCUMENTS_SEEN = "packed documents that see one another", "Hide the keys of other documents."
    STALE_MASK = "a mask that is kept from an earlier call", "Build the padding mask anew in each call."
    SOURCE_CAUSAL = "a causal mask on cross-attention", "Let every query see the whole source."
    SOURCE_PADS_SEEN = "a source padding mask that is not applied", "Pass it to cross-attention in every layer."

    # How attention weighs it
    SCORE_SCALE = "a wrong attention scale", "Divide the scores by sqrt(head size), once."
    SOFTMAX_AXIS = "a softmax over the queries", "Take the softmax over the keys, the last axis."
    SOFTMAX_OVERFLOW = "a softmax that overflows", "Subtract each row's maximum before exponentiating."
    SOFTCAP = "soft-capping that is lost or wrong", "Apply cap * tanh(x / cap), before any mask."
    HEAD_GROUPING = "query heads that share the wrong keys", "Use repeat_interleave on the heads, not repeat."
    HEAD_LAYOUT = "heads that are split or merged wrongly", "View as [B, T, heads, d], and transpose; undo it alike."
    QK_NORM = "QK-norm that is lost or misplaced", "Normalise each head's queries and keys before RoPE."
    ALIBI_SLOPES = "wrong ALiBi slopes", "Head h of H subtracts 2 ** (-8h / H) times the distance, after the scale."

    # Positions
    ROPE_BASE = "a wrong RoPE base", "Read the base (rope_theta) from the config."
    ROPE_PAIRING = (
        "RoPE that pairs the wrong channels",
        "Pair halves or neighbours as the weights expect, or permute the query and key weights to suit.",
    )
    ROPE_MALFORMED = "RoPE that is not a rotation", "Give x, its turned copy and the angles the same channel order."
    ROPE_LOST = "RoPE that is not applied to both queries and keys", "Turn both, and cache the keys once turned."
    ROPE_DIRECTION = "RoPE that turns the wrong way", "A pair (a, b) becomes (a cos - b sin, b cos + a sin)."
    ROPE_FRACTION = "RoPE on the wrong share of each head", "Turn the first rope_fraction of the channels only."
    ROPE_SCALING = "RoPE scaling that is lost or wrong", "Apply the config's scaling, with its factor and length."
    YARN_FACTOR = "YaRN without its attention factor", "Multiply the cosines and sines by 1 + 0.1 ln(factor)."
    ROPE_TWICE = "cached keys that are turned again", "Turn only the new keys, before they join the cache."
    ANGLE_PRECISION = "rotation angles that lose precision", "Keep positions and angles in float32, outside autocast."
    STAYS_STRETCHED = "positions that stay stretched after a long call", "Work them out from each call's own length."
    POSITIONS_RESTART = "positions that restart in each cached call", "Start them at the cached length."
    POSITIONS_OFF = "positions that are off by a constant", "The first new token's position is the cached length."
    PADS_TAKE_POSITIONS = "pads that count towards positions", "Count real tokens only: mask.cumsum(-1) - 1."
    POSITIONS_SPAN_DOCUMENTS = "positions that run on across documents", "Restart them at each document."
    POSITIONS_BY_ROW = "positions taken along the batch", "Index the table by the length axis."

    # The cache, and generating
    CACHE_LOSES_PAST = "a cache that loses earlier tokens", "Append to the layer's own entry, and attend to it all."
    CACHE_SHARED = "a layer that reads another layer's cache", "Index the cache by the layer."
    STATE_RESTARTS = (
        "a convolution or token shift that restarts in each cached call",
        "Keep its last inputs in the cache, and put them before each chunk.",
    )
    STALE_REORDER = "cached state that reordering leaves behind", "Reorder every tensor of every layer."
    STALE_REWIND = "cached state that rewinding leaves behind", "Cut the newest entries from every tensor."
    CACHE_NOT_RESET = "a cache that outlives its session", "Start each sequence with an empty cache."
    GENERATE_OFF = "a generation loop that is off by one", "Feed every token once, and read the last position."
    TEMPERATURE = "a temperature that is applied wrongly", "Divide the logits by it, before top-k and top-p."
    TOP_K = "top-k that keeps the wrong tokens", "Keep exactly the k largest logits."
    TOP_P = "top-p that keeps the wrong tokens", "Keep the fewest likeliest tokens whose probabilities reach p."
    MIN_P = "min-p that keeps the wrong tokens", "Keep the tokens whose probability is at least p times the largest."
    PENALTY = (
        "a repetition penalty that is applied wrongly",
        "Lower the logits of each row's own earlier tokens only: divide positive ones, and multiply negative ones.",
    )
    STOP_TOKEN = "a stop token that is handled wrongly", "Track each row with finished |= token == stop_token."

    # Norms
    UNBIASED_VARIANCE = "a variance that is divided by D - 1", "Pass unbiased=False (correction=0)."
    CENTRING = "the other kind of norm", "LayerNorm subtracts the mean, and RMSNorm does not."
    NO_ROOT = "a norm that lacks its square root", "Divide by sqrt(variance + eps)."
    NORM_SUMS = "a norm that sums its squares", "Take their mean."
    EPSILON = "a wrong epsilon", "Read it from the config."
    EPSILON_OUTSIDE = "an epsilon outside the square root", "Divide by sqrt(variance + eps), not by std + eps."
    BIAS_DROPPED = "a bias that is never added", "Add it, on fused paths too."
    GAIN_DROPPED = "a norm whose gain is never applied", "Multiply the normalised token by it."
    GAIN_OFFSET = "a wrong gain offset", "Gemma's norms multiply by 1 + weight, and most others by weight."
    AFFINE_ORDER = "a gain or bias that is applied out of order", "Normalise, multiply by the gain, then add the bias."
    NORM_AXIS = "a norm over the wrong axes", "Take the statistics over the last axis alone."
    ONE_PASS_VARIANCE = "a variance taken as E[x^2] - E[x]^2", "Subtract the mean first, then square."
    NORM_OVERFLOW = "a norm whose squares overflow", "Take the statistics in float32."
    NORM_SKIPPED = "a norm that is skipped", "Apply each sublayer's own norm, and the final one."
    NORM_ORDER = "a norm on the wrong side of its sublayer", "Pre-norm is x + f(norm(x)); post-norm is norm(x + f(x))."

    # Blocks
    NO_SKIP = "a missing skip connection", "Add the sublayer's output to its input."
    SKIP_AFTER_NORM = "a skip connection that starts after the norm", "Write x + f(norm(x)), and leave x as it is."
    SKIP_TOO_EARLY = "a skip connection that starts at the block's input", "Start it after the previous sublayer."
    TERM_SCALED = "a residual term that is scaled or lost", "Add the stream and the sublayer's output, once each."
    STALE_STREAM = "a sublayer that reads the wrong point of the stream", "Feed it the stream that the spec gives it."
    BLOCK_DISCARDED = "a block whose output is not used", "Run every block, and feed each one's output to the next."
    WRONG_WIDTH = "a sublayer that ends at the wrong width", "Project back to the stream's width."
    ACTIVATION = (
        "a wrong activation function",
        "Use the one that the weights were trained with, or correct the spec.",
    )
    GATE_SWAPPED = "the gate and up projections swapped", "The activation goes on the gate: act(gate(x)) * up(x)."
    EXPERT_SHARES = "expert weights that do not sum to one", "Take the softmax over the chosen experts alone."
    EXPERT_COUNT = "a wrong number of active experts", "Read it from the config."
    EXPERT_CAPACITY = (
        "a limit on each expert's tokens, which couples them",
        "Lift the limit outside training, or declare the failure expected.",
    )
    HEAD_TIED = "a head that reads the embedding table", "Tie the two only if the config says so."
    EMBEDDING_SCALE = "a wrong scale on the embeddings", "Multiply them by sqrt(width) only if the spec says so."

    # Converting weights
    UNRELATED = (
        "a decoder that is unrelated to its source",
        "Give --against the decoder that it was made from, and check that its weights are loaded at all.",
    )
    NOT_LOADED = "a tensor that was never loaded", "Load with strict=True, and map every name of the checkpoint."
    TRANSPOSED = "a transposed matrix", "Check whether each side stores [out, in] or [in, out]: a square one fits both."
    SWAPPED = "weights that have changed places", "Check the map of names, and the order in which parts are fused."
    ROWS_PERMUTED = (
        "weights that are permuted wrongly",
        "Permute queries and keys alike, within each head, and each by its own number of heads.",
    )
    SCRAMBLED = "a matrix whose values are out of place", "Transpose it, where view or reshape only changes its shape."
    WEIGHT_CHANGED = "a weight whose values were changed", "Copy it as it is, or undo the change where it is applied."

    # Calls and training
    DROPOUT = "dropout or other noise that stays on in evaluation", "Pass training=self.training, or a rate of 0."
    ROWS_MIXED = "an operation across the rows of a batch", "Check the axis of each mean, softmax and reshape."
    IN_PLACE = "a change in place to the caller's tensor", "Write x = x + y rather than x += y."
    GRADIENT_CUT = "a gradient that is cut", "Look for detach(), .data or no_grad() in the forward pass."
    WRONG_BACKWARD = "a backward pass that disagrees with its forward pass", "Check it with torch.autograd.gradcheck."
    CHECKPOINTING = (
        "checkpointing that recomputes something else",
        "Pass use_reentrant=False and every argument, and keep the random state.",
    )
    QUANTISATION_COUPLES = (
        "per-tensor dynamic quantisation, whose one scale couples all the tokens of a call",
        "The law holds without it. To accept that, add ,allow_coupling=true to the target.",
    )


class Explanation(NamedTuple):
    cause: Cause
    detail: str | None = None  # such as the amount that was measured

    def __str__(self) -> str:
        return f"{self.cause.phrase}: {self.detail}" if self.detail else self.cause.phrase
