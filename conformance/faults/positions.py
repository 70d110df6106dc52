"""Faults in RoPE, and in the positions that it is given."""

from typing import Any

import torch
from torch import Tensor

from ..causes import Cause
from ..reference.attention import SelfAttention
from ..reference.context import Context
from ..reference.positions import rope_frequencies, rope_magnitude, rotate
from .fault import fault

_YARN: dict[str, Any] = {"rope_scaling": "yarn", "rope_factor": 4.0, "trained_length": 32}


class _OtherFrequencies(SelfAttention):
    def changes(self) -> dict[str, object]:
        raise NotImplementedError

    def frequencies(self, context: Context) -> Tensor:
        exact = rope_frequencies(self.spec.model_copy(update=self.changes()), int(context.positions.max()) + 1)
        return exact.to(getattr(torch, self.spec.rope_frequency_dtype))


@fault(Cause.ROPE_BASE, "parity.forward")
class WrongRopeBase(_OtherFrequencies):
    """RoPE's base is ten times the spec's."""

    amount, amounts, measure = 1e5, (1e2, 1e3, 1.2e4, 1e5, 1e6, 1e8), "it is {:,.0f}"

    def changes(self) -> dict[str, object]:
        return {"rope_base": self.amount}


@fault(Cause.ROPE_FRACTION, "parity.forward", rope_fraction=0.5)
class TurnsWholeHead(_OtherFrequencies):
    """Every channel is turned, where only some should be."""

    amount, amounts, measure = 100, (100, 75, 50, 25), "{}% is turned"

    def changes(self) -> dict[str, object]:
        return {"rope_fraction": self.amount / 100}


@fault(Cause.ROPE_SCALING, "parity.forward", rope_scaling="llama3", rope_factor=8.0, trained_length=64)
class ScalingLost(_OtherFrequencies):
    """The frequencies are not scaled."""

    def changes(self) -> dict[str, object]:
        return {"rope_scaling": "none"}


@fault(Cause.ROPE_SCALING, "parity.forward", **_YARN)
class ScalesEveryPair(_OtherFrequencies):
    """All frequencies are divided alike."""

    amount, amounts, measure = 4.0, (0.5, 2.0, 4.0, 8.0), "every frequency is divided by {:.3g}"

    def changes(self) -> dict[str, object]:
        return {"rope_scaling": "linear", "rope_factor": self.amount}


@fault(Cause.YARN_FACTOR, "parity.forward", **_YARN)
class YarnFactorLost(SelfAttention):
    """YaRN's frequencies are used without its attention factor."""

    def rotate(self, x: Tensor, angle: Tensor) -> Tensor:
        return rotate(x, angle, adjacent=self.spec.rope_pairing == "adjacent")


@fault(Cause.ROPE_PAIRING, "parity.forward")
class WrongPairing(SelfAttention):
    """Neighbours are paired where halves should be, as when a conversion does not permute the weights."""

    def rotate(self, x: Tensor, angle: Tensor) -> Tensor:
        return rotate(x, angle, adjacent=self.spec.rope_pairing != "adjacent", magnitude=rope_magnitude(self.spec))


@fault(Cause.ROPE_PAIRING, "parity.forward")
class KeysPermuted(SelfAttention):
    """A conversion permuted the keys' weights for the other pairing, and not the queries'."""

    amount, amounts, measure = "keys", ("keys", "queries", "both"), "the weights of {} are permuted"
    backwards = False

    def normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        shape = (2, -1) if (self.spec.rope_pairing == "halves") != self.backwards else (-1, 2)
        q = q if self.amount == "keys" else q.unflatten(-1, shape).mT.flatten(-2)
        k = k if self.amount == "queries" else k.unflatten(-1, shape).mT.flatten(-2)
        return super().normed(q, k)


@fault(Cause.ROPE_PAIRING, "parity.forward")
class KeysNotPermuted(KeysPermuted):
    """A port to the other pairing permuted the queries' weights, and not the keys'."""

    measure, backwards = "the weights of {} are not permuted, or are permuted backwards", True


@fault(Cause.ROPE_MALFORMED, "parity.forward")
class MixesPairings(SelfAttention):
    """-x[1::2] and x[::2] are joined end to end, while x stays in place."""

    amount, amounts, measure = "ho", ("ho", "no", "hn", "nh"), None

    def rotate(self, x: Tensor, angle: Tensor) -> Tensor:
        x, rest = x.split([2 * angle.shape[-1], x.shape[-1] - 2 * angle.shape[-1]], -1)
        angles = {"h": angle.repeat(1, 1, 2), "n": angle.repeat_interleave(2, -1)}
        even, odd, (first, second) = x[..., ::2], x[..., 1::2], x.chunk(2, -1)
        partners = {"o": torch.cat([-odd, even], -1), "h": torch.cat([-second, first], -1)}
        partners["n"] = torch.stack([-odd, even], -1).flatten(-2)
        # The amount names the order of the angles and of the partners: by halves, by neighbours, or odd then even.
        angle, partner = angles[self.amount[0]][:, None], partners[self.amount[1]]
        return torch.cat([(x * angle.cos() + partner * angle.sin()).to(x.dtype), rest], -1)


@fault(Cause.ROPE_DIRECTION, "parity.forward")
class TurnsBackwards(SelfAttention):
    """The sine has the wrong sign."""

    def rotate(self, x: Tensor, angle: Tensor) -> Tensor:
        return super().rotate(x, -angle)


@fault(Cause.ROPE_LOST, "parity.forward")
class KeysNotTurned(SelfAttention):
    """Only the queries are turned."""

    amount, amounts, measure = "keys", ("keys", "queries", "both"), "{} stay as they are"

    def placed(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        turned_q, turned_k = super().placed(q, k, context)
        return turned_q if self.amount == "keys" else q, turned_k if self.amount == "queries" else k


@fault(Cause.ROPE_LOST, "cache.steps")
class CachesUnturnedKeys(SelfAttention):
    """The cache gets the keys from before they were turned."""

    def placed(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        self.unturned = k
        return super().placed(q, k, context)

    def with_past(self, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, ...]:
        keys, values = super().with_past(vars(self).pop("unturned"), v, context)
        return torch.cat([keys[:, :, : -k.shape[2]], k], 2), values


@fault(Cause.ROPE_TWICE, "cache.steps")
class TurnsCachedKeysAgain(SelfAttention):
    """Turned keys are cached, and each call turns them once more."""

    def with_past(self, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, ...]:
        keys, values = super().with_past(k, v, context)
        old = keys.shape[2] - k.shape[2]
        angle = self.angles(context.positions[:, :old], self.frequencies(context), k)
        keys = torch.cat([self.rotate(keys[:, :, :old], angle), k], 2)
        if context.cache is not None:
            context.cache.layers[self.layer] = keys, values
        return keys, values


@fault(Cause.ANGLE_PRECISION, "parity.forward", "position.shift")
class PositionsInBfloat16(SelfAttention):
    """Positions pass through bfloat16, which cannot count past 256."""

    def angles(self, positions: Tensor, frequencies: Tensor, like: Tensor) -> Tensor:
        return super().angles(positions.bfloat16(), frequencies, like)


@fault(Cause.ANGLE_PRECISION, "parity.forward", "position.shift")
class AnglesInBfloat16(SelfAttention):
    """Positions are multiplied by the frequencies in bfloat16, as under autocast."""

    def angles(self, positions: Tensor, frequencies: Tensor, like: Tensor) -> Tensor:
        exact = super().angles(positions, frequencies, like)
        return (positions.bfloat16()[..., None] * frequencies.to(like.device, torch.bfloat16)).to(exact.dtype)


@fault(Cause.STAYS_STRETCHED, "state.history", rope_scaling="dynamic_ntk", rope_factor=2.0, trained_length=32)
class StaysStretched(SelfAttention):
    """The frequencies are stretched for a long input, and stay so."""

    longest = 0

    def frequencies(self, context: Context) -> Tensor:
        self.longest = max(self.longest, int(context.positions.max()) + 1)
        return rope_frequencies(self.spec, self.longest)


@fault(Cause.POSITIONS_RESTART, "cache.steps")
class PositionsRestart(SelfAttention):
    """Every call counts its positions from zero."""

    def positions(self, queries: int, context: Context) -> Tensor:
        return (super().positions(queries, context) - (context.keep.shape[1] - queries)).clamp(min=0)


@fault(Cause.POSITIONS_OFF, "cache.steps")
class StepsOffByOne(SelfAttention):
    """On a warm cache, positions are one too far."""

    amount, amounts, measure = 1, (1, -1), "{:+} on a warm cache"

    def positions(self, queries: int, context: Context) -> Tensor:
        return super().positions(queries, context) + self.amount * (queries < context.keep.shape[1])


@fault(Cause.POSITIONS_OFF, "cache.steps")
class ReadsLengthAfterAppending(SelfAttention):
    """On a warm cache, positions start at the length that includes the new tokens."""

    def positions(self, queries: int, context: Context) -> Tensor:
        return super().positions(queries, context) + queries * (queries < context.keep.shape[1])


@fault(None, "cache.steps", **_YARN)
class StepsStopAtTrainedLength(SelfAttention):
    """A step's position is clamped to the trained length."""

    def positions(self, queries: int, context: Context) -> Tensor:
        positions = super().positions(queries, context)
        return positions.clamp(max=self.spec.trained_length) if queries == 1 else positions
