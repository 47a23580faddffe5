"""The norms with a weight for each channel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastnorm
from fastnorm.torch._bridge.host import is_channels_last, new_image
from fastnorm.torch._bridge.operator import Needs, Operator
from fastnorm.torch._bridge.routes import is_captured, is_small_and_tame, mirrors, require, suit_a_norm
from fastnorm.torch._layers.layer import Layer, Smallest, weight_and_bias


class _ChannelNorm(Operator):
    gradients = 3

    def result(self, x: Tensor, *rest: Any) -> Tensor:
        return new_image(x, x.shape, is_channels_last(x))


class _GroupNorm(_ChannelNorm):
    tensors, options = "Tensor input, Tensor? weight, Tensor? bias", "int groups, float eps"

    def statistics(self, x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> list[Tensor]:
        return [x.new_empty((x.shape[0], groups), dtype=torch.float64) for _ in range(2)]

    def forward(self, y: Any, x: Any, weight: Any, bias: Any, groups: int, eps: float) -> Any:
        return fastnorm.group_norm(x, groups, weight, bias, eps=eps, return_stats=True, out=y)[1:]

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, weight: Any, bias: Any, *rest: Any) -> None:
        mean, rstd, groups, eps = rest
        fastnorm.group_norm_backward(dy, x, groups, weight, mean=mean, rstd=rstd, eps=eps, needs=needs, out=out)

    def in_pytorch(self, x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> Tensor:
        return F.group_norm(x, groups, weight, bias, eps)


class _BatchNorm(_ChannelNorm):
    tensors, options = "Tensor input, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? var", "float eps"

    def statistics(self, x: Tensor, *rest: Any) -> list[Tensor]:
        return [x.new_empty(x.shape[1], dtype=torch.float64) for _ in range(2)]

    def forward(self, y: Any, x: Any, weight: Any, bias: Any, mean: Any, var: Any, eps: float) -> Any:
        return fastnorm.batch_norm(x, weight, bias, mean=mean, var=var, eps=eps, return_stats=True, out=y)[1:]

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, weight: Any, bias: Any, *rest: Any) -> None:
        given_mean, _, mean, var, eps = rest
        training = given_mean is None
        fastnorm.batch_norm_backward(
            dy, x, weight, mean=mean, var=var, training=training, eps=eps, needs=needs, out=out
        )

    def in_pytorch(self, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, eps: float) -> Tensor:
        return F.batch_norm(x, mean, var, weight, bias, mean is None, eps=eps)


_group_norm, _batch_norm = _GroupNorm("group_norm"), _BatchNorm("batch_norm")


def _require_values(x: Tensor, weight: Tensor | None, bias: Tensor | None, *statistics: Tensor | None) -> None:
    require(not x.is_nested and x.dim() >= 2 and x.numel() > 0 and (bias is None or weight is not None))
    require(suit_a_norm(x, weight, bias, *statistics))
    require(not any(each is not None and each.requires_grad for each in statistics))


def _update(running: Tensor | None, batch: Tensor, momentum: float) -> None:
    if running is not None:
        # PyTorch's own update does not count as a change either, so an earlier call can still be differentiated.
        (running if is_captured() else running.data).lerp_(batch.to(running.dtype), momentum)


@mirrors(F.group_norm)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels of each sample, as ``torch.nn.functional.group_norm`` does."""
    _require_values(input, weight, bias)
    require(input.numel() > num_groups)
    return _group_norm(input, weight, bias, num_groups, eps)[0]


@mirrors(F.batch_norm)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel and update its running statistics, as ``torch.nn.functional.batch_norm`` does."""
    _require_values(input, weight, bias, running_mean, running_var)
    if not training:
        require(running_mean is not None and running_var is not None)
        return _batch_norm(input, weight, bias, running_mean, running_var, eps)[0]
    count = input.numel() // input.shape[1]
    require(count > 1 and eps > 0 and (running_mean is None) == (running_var is None))
    require(all(each is None or each.shape == input.shape[1:2] for each in (running_mean, running_var)))
    y, mean, var = _batch_norm(input, weight, bias, None, None, eps)
    _update(running_mean, mean, momentum)
    _update(running_var, var * (count / (count - 1)), momentum)
    return y


@mirrors(F.instance_norm)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample, as ``torch.nn.functional.instance_norm`` does."""
    _require_values(input, weight, bias)
    require(use_input_stats and running_mean is None and running_var is None)
    require(input.numel() > input.shape[0] * input.shape[1])
    # PyTorch's result is contiguous whatever the input's layout, and models rely on that.
    return _group_norm(input.contiguous(), weight, bias, input.shape[1], eps)[0]


class GroupNorm(Layer, nn.GroupNorm):
    """``torch.nn.GroupNorm`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        # With channels last, PyTorch's kernel loses the digits of data far from zero.
        is_theirs = is_small_and_tame(input, Smallest.GROUP_NORM) and (
            type(input) is not Tensor or input.is_contiguous()
        )
        return (F.group_norm if is_theirs else group_norm)(input, self.num_groups, weight, bias, self.eps)


class _BatchNormLayer(Layer, nn.modules.batchnorm._BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, torch.fx.Proxy):
            self._check_input_dim(input)
        momentum = self.momentum or 0.0
        if self.training and self.track_running_stats and (batches := self.num_batches_tracked) is not None:
            batches.add_(1)
            momentum = 1 / float(batches) if self.momentum is None else momentum
        is_unused = self.training and not self.track_running_stats
        mean, var = (None, None) if is_unused else (self.running_mean, self.running_var)
        training = self.training or (mean is None and var is None)
        return (F.batch_norm if is_small_and_tame(input, Smallest.BATCH_NORM) else batch_norm)(
            input, mean, var, *weight_and_bias(self), training, momentum, self.eps
        )


class _InstanceNormLayer(Layer, nn.modules.instancenorm._InstanceNorm):
    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        uses_input = self.training or not self.track_running_stats
        return (F.instance_norm if is_small_and_tame(input, Smallest.INSTANCE_NORM) else instance_norm)(
            input,
            self.running_mean,
            self.running_var,
            *weight_and_bias(self),
            uses_input,
            self.momentum or 0.0,
            self.eps,
        )


class BatchNorm1d(_BatchNormLayer, nn.BatchNorm1d):
    """``torch.nn.BatchNorm1d`` on fastnorm's kernels."""


class BatchNorm2d(_BatchNormLayer, nn.BatchNorm2d):
    """``torch.nn.BatchNorm2d`` on fastnorm's kernels."""


class BatchNorm3d(_BatchNormLayer, nn.BatchNorm3d):
    """``torch.nn.BatchNorm3d`` on fastnorm's kernels."""


class InstanceNorm1d(_InstanceNormLayer, nn.InstanceNorm1d):
    """``torch.nn.InstanceNorm1d`` on fastnorm's kernels."""


class InstanceNorm2d(_InstanceNormLayer, nn.InstanceNorm2d):
    """``torch.nn.InstanceNorm2d`` on fastnorm's kernels."""


class InstanceNorm3d(_InstanceNormLayer, nn.InstanceNorm3d):
    """``torch.nn.InstanceNorm3d`` on fastnorm's kernels."""
