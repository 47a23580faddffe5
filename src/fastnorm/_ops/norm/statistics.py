"""A line's mean and variance, and the map from its elements to h = (z - mean) * rstd.

z is x, or alpha * x + gx. Most lines lie near zero and need one pass, for the sums of z and z**2. Any other is
measured again about a better centre, and if its squares leave the type's range, at another power-of-two scale.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.common.lines import Cells, Line, Place, each
from fastnorm._simd.control import repeat_while, when
from fastnorm._simd.element import LARGEST
from fastnorm._simd.shuffle import any_lane
from fastnorm._simd.value import (
    F32,
    F64,
    Float,
    Kind,
    Value,
    Var,
    as_value,
    constant,
    fma,
    is_finite,
    minimum,
    select,
    sqrt,
)

# A mean square below the first, or an overflow, asks for scaling by the second or its inverse.
_VANISHING = {F32: 2.0**-70, F64: 2.0**-800}
_RESCALE = {F32: 2.0**88, F64: 2.0**600}
# How far from its centre a mean may lie, in standard deviations, before squaring would lose bits.
_NEAR = 0.5
_CENTRINGS = 3


def most_reductions(has_gx: bool, is_given: bool = False) -> int:
    """Of a line, in `measure` or in `given`."""
    return 2 * has_gx + (0 if is_given else 2 + _CENTRINGS)


class Formula(NamedTuple):
    centred: bool
    alpha: Float
    eps: Float


class Source(NamedTuple):
    """The elements of one line."""

    line: Line
    x: Cells
    gx: Cells | None
    formula: Formula

    @property
    def length(self) -> Value:
        return as_value(self.line.length).to(F64)


class Frame(NamedTuple):
    """Coordinates u = z * scale - (alpha * x_centre + centre), in which a line is well conditioned.

    x and gx are centred apart, so that forming their sum loses nothing either.
    """

    scale: Value
    x_centre: Value
    centre: Value

    def read(self, source: Source, place: Place) -> Value:
        x, (scale, x_centre, centre) = source.x.read(place), map(place.pick, self)
        if source.gx is None:
            return fma(x, scale, -centre)
        gx = fma(source.gx.read(place).to(x.kind), scale, -centre)
        return fma(as_value(source.formula.alpha).to(x.kind), fma(x, scale, -x_centre), gx)

    def origin(self, source: Source) -> Value:
        centre = self.centre.to(F64)
        return centre if source.gx is None else fma(source.formula.alpha, self.x_centre.to(F64), centre)


class _Variables(NamedTuple):
    """A frame while it is being chosen."""

    scale: Var
    x_centre: Var
    centre: Var


class Standardiser(NamedTuple):
    """h = u * gain + offset, in a frame that `is_plain` if u is z."""

    scale: Value
    x_centre: Value
    centre: Value
    gain: Value
    offset: Value
    is_plain: Value

    def read(self, source: Source, place: Place) -> Value:
        return fma(Frame(*self[:3]).read(source, place), place.pick(self.gain), place.pick(self.offset))

    def plain(self) -> "Standardiser":
        """The same where `is_plain` holds, but with a frame that folds away."""
        return self._replace(**_identity(self.gain.kind)._asdict())


def _identity(kind: Kind, lanes: int = 0) -> Frame:
    return Frame(constant(1, kind, lanes), constant(0, kind, lanes), constant(0, kind, lanes))


def _moments(source: Source, frame: Frame, wanted: Cells | None = None) -> tuple[Value, Value]:
    """The means of u (0 for RMS) and of u**2."""

    def terms(place: Place, sums: Sequence[Value]) -> list[Value]:
        if wanted:
            wanted.prefetch(place)
        u = frame.read(source, place)
        return [fma(u, u, sums[0]), *(total + u for total in sums[1:])]

    sums = source.line.sums(1 + source.formula.centred, each(terms))
    square, *first = (total * (1 / source.length) for total in sums)
    return first[0] if first else constant(0, F64, square.lanes), square


def _x_centre(source: Source, scale: Value) -> Value:
    """The mean of scaled x, which for a constant line is exact."""
    first = source.line.first(source.x) * scale

    def terms(place: Place, sums: Sequence[Value]) -> list[Value]:
        return [sums[0] + fma(source.x.read(place), place.pick(scale), -place.pick(first))]

    return first + (source.line.sums(1, each(terms))[0] / source.length).to(first.kind)


def _standardiser(frame: Frame, shift: Value, gain: Value, is_plain: Value) -> Standardiser:
    """From the mean and rstd of u. A constant line with a tiny eps must give 0, not 0 * inf."""
    kind = frame.scale.kind
    gain = select(is_finite(gain), minimum(gain, LARGEST[kind]), gain)
    scale, x_centre, centre = (Value(field.node) for field in frame)
    return Standardiser(scale, x_centre, centre, gain.to(kind), (-shift * gain).to(kind), is_plain)


def is_far(shift: Value, square: Value, near: float = _NEAR) -> Value:
    """From the means of u and of u**2."""
    return (shift != 0) & (shift * shift * (1 + near**-2) >= square)  # equal if both have vanished


def _out_of_range(square: Value, eps: Float, kind: Kind) -> tuple[Value, Value]:
    return square + eps < _VANISHING[kind], ~(square < LARGEST[kind])


def _rescaling(tiny: Value, huge: Value, kind: Kind) -> Value:
    return select(tiny, constant(_RESCALE[kind], kind), select(huge, constant(1 / _RESCALE[kind], kind), 1))


def scale_for_moments(square: Value, eps: Float, kind: Kind) -> Value:
    """The scale that brings a mean square into the range of `kind`."""
    return _rescaling(*_out_of_range(square, eps, kind), kind)


def scale_for_statistics(mean: Value, rstd: Value, kind: Kind) -> Value:
    """The same for given statistics, in float64."""
    limit = _VANISHING[kind] ** -0.5
    return _rescaling((rstd > limit) & (abs(mean) < 1), rstd < 1 / limit, kind).to(F64)


def gain_and_rstd(variance: Value, scale: Value, eps: Value) -> tuple[Value, Value]:
    """From the variance of u."""
    is_constant = (variance <= 0) & (scale < 1)  # where the scaled eps may have vanished
    gain = select(is_constant & (eps > 0), 1.0, 1 / sqrt(variance + eps * scale * scale))
    return gain, select(is_constant, 1 / sqrt(eps), gain * scale)


def measure(source: Source, wanted: Cells | None = None) -> tuple[Standardiser, Value, Value]:
    """The map to h, the mean and rstd. Meanwhile `wanted` is prefetched."""
    kind, eps = source.line.kind, as_value(source.formula.eps)
    moments = _moments(source, _identity(kind), wanted)
    shift, square = (Var(moment) for moment in moments)
    variables = _Variables(*map(Var, _identity(kind, shift.lanes)))
    frame = Frame(*variables)
    gain = Var(1 / sqrt(square - shift * shift + eps))
    rstd, mean = Var(gain), Var(shift)

    vanishes, overflows = _out_of_range(square, eps, kind)
    is_plain = ~any_lane(vanishes | overflows | is_far(shift, square))
    with when(~is_plain):
        scale = _rescaling(vanishes, overflows, kind)
        variables.scale.set(scale)
        stale, centrings = Var(any_lane(vanishes | overflows)), Var(0)
        with repeat_while(lambda: stale | any_lane(is_far(shift, square)) & (centrings < _CENTRINGS)):
            with when(~stale):
                centre = frame.origin(source) + shift
                if source.gx is not None:
                    with when(centrings == 0):
                        variables.x_centre.set(select(is_far(shift, square), _x_centre(source, scale), 0))
                    centre = fma(-source.formula.alpha, frame.x_centre.to(F64), centre)
                variables.centre.set(select(is_far(shift, square), centre.to(kind), frame.centre))
                centrings += 1
            for moment, value in zip((shift, square), _moments(source, frame), strict=True):
                moment.set(value)
            stale.set(False)
        wide_scale = scale.to(F64)
        for variable, value in zip((gain, rstd), gain_and_rstd(square - shift * shift, wide_scale, eps), strict=True):
            variable.set(value)
        mean.set((frame.origin(source) + shift) / wide_scale)
    return _standardiser(frame, shift, gain, is_plain), mean.get(), rstd.get()


def given(source: Source, mean: Value, rstd: Value) -> Standardiser:
    """The map to h for statistics that the caller brings."""
    kind = source.line.kind
    variables = _Variables(*map(Var, _identity(kind, rstd.lanes)))
    frame = Frame(*variables)
    shift, gain = Var(mean), Var(rstd)
    scale = scale_for_statistics(mean, rstd, kind)
    spread = 1 - 1.001 * source.formula.eps * rstd * rstd  # the variance of h, or a little less
    unusual = (scale != 1) | (mean != 0) & ((mean * rstd) * (mean * rstd) > _NEAR**2 * spread)
    with when(any_lane(unusual)):
        variables.scale.set(scale.to(kind))
        rest = mean * scale
        if source.gx is not None:
            variables.x_centre.set(select(unusual, _x_centre(source, frame.scale), 0))
            rest = fma(-source.formula.alpha, frame.x_centre.to(F64), rest)
        variables.centre.set(select(unusual, rest.to(kind), 0))
        shift.set(rest - frame.centre.to(F64))
        gain.set(rstd / scale)
    return _standardiser(frame, shift, gain, ~any_lane(unusual))
