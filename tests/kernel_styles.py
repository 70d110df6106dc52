"""Kernels for the tests. Each takes the name of a fault to have."""

import ctypes

import torch


def tiled_attention(fault=None, tile=32):
    """An online softmax, written as a GPU kernel would be."""

    def attention(q, k, v):
        out = torch.empty(q.shape, dtype=q.dtype)
        queries, keys, size = q.shape[2], k.shape[2], q.shape[3]
        if fault == "ignores strides":
            k = k.as_strided(k.shape, torch.empty(k.shape).stride())
        if fault == "uses k's strides for v" and v.untyped_storage().nbytes() >= k.untyped_storage().nbytes():
            v = v.as_strided(v.shape, k.stride())
        if fault == "reads spare cache" and v.stride(1) > keys * v.stride(2) > 0 and v.stride(2) == size:
            v = v + 0 * v.as_strided(v.shape, v.stride(), size)
        if fault == "decodes from a contiguous cache" and queries == 1:
            v = v.as_strided(v.shape, torch.empty(v.shape).stride())
        if fault == "scales q in place":
            q.mul_(2)
        group = q.shape[1] // k.shape[1]
        shared = torch.arange(q.shape[1]) % k.shape[1] if fault == "wrong groups" else torch.arange(q.shape[1]) // group
        q, k, v = q.float(), k[:, shared].float(), v[:, shared].float()
        if fault == "drops channels past 128":
            q, k = q[..., :128], k[..., :128]
        maximum = torch.full((*q.shape[:3], 1), 0.0 if fault == "starts its maximum at 0" else -torch.inf)
        total = summed = 0
        last = torch.arange(queries)[:, None] + (0 if fault == "anchored at the first key" else keys - queries)
        for start in range(0, max(1, keys // tile * tile) if fault == "drops a partial tile" else keys, tile):
            scores = q @ k[:, :, start : start + tile].mT / (size + 8 * (fault == "wrong scale")) ** 0.5
            slots = torch.arange(start, start + scores.shape[-1])
            if fault == "leaks faintly":
                scores = scores + 0.01 * scores.roll(-1, -1)
            scores = scores.masked_fill(slots > last, -1e4 if fault == "finite mask" else -torch.inf)
            grown = torch.zeros(()) if fault == "no maximum" else torch.maximum(maximum, scores.amax(-1, True))
            rescale, weights = (maximum - grown).exp(), (scores - grown).exp()
            summed = summed * (1 if fault == "does not rescale" else rescale) + weights @ v[:, :, start : start + tile]
            maximum, total = grown, total * rescale + weights.sum(-1, True)
        end = 128 if fault == "leaves output unwritten" else queries
        out[:, :, :end] = (summed / total)[:, :, :end]
        if fault == "writes past the end" and queries == 17:
            ctypes.memset(out.data_ptr() + out.nbytes, 0, 4)
        return out

    return attention


def running_sum_norm(fault=None, centres=True):
    """Every sum is taken one term at a time in float32, as in a plain C loop."""

    def mean(x):
        if fault == "drops a partial tile" and x.shape[-1] > 32:
            return mean(x[..., : x.shape[-1] // 32 * 32]) if x.shape[-1] % 32 else x.mean(-1, True)
        return torch.from_numpy(x.contiguous().numpy().cumsum(-1, dtype="float32")[..., -1:]) / x.shape[-1]

    def norm(x, weight, bias, eps):
        wide = x.as_strided(x.shape, torch.empty(x.shape).stride()) if fault == "ignores strides" else x
        wide = wide.float()
        centred = wide - mean(wide) * centres
        variance = mean(wide * wide) - mean(wide) ** 2 if fault == "one-pass variance" else mean(centred * centred)
        y = centred / (variance + (1e-5 if fault == "fixed epsilon" else eps)).sqrt() * weight
        y = y if bias is None or fault == "drops the bias" else y + bias
        if fault == "overflows when wide" and x.shape[-1] > 1024:
            y = y * centred.half().square().isfinite()
        if fault == "stops at 4096":
            y[..., 4096:] = 0
        return y.to(x.dtype)

    return norm


def add_norm(fault=None):
    """In place, as inference engines do it."""

    def fused(x, residual, weight, bias, eps):
        total = x.float() + residual * (fault != "drops the residual")
        if fault != "returns the old residual":
            residual.copy_(total)
        return x.copy_(running_sum_norm(centres=False)(total, weight, bias, eps)), residual

    return fused


def rope(fault=None):
    def turn(x, positions):
        size = x.shape[-1]
        base = 10_100 if fault == "wrong base" else 10_000
        if fault == "ignores the offset":
            positions = positions - positions[:, :1]
        if fault == "counts on from the first position":
            positions = positions[:, :1] + torch.arange(positions.shape[1])
        if fault == "changes its positions":
            positions = positions.add_(1) - 1
        if fault == "uses the first row's positions":
            positions = positions[:1]
        angle = positions[..., None, None] * base ** (-torch.arange(0, size, 2) / size)
        angle = angle.bfloat16().float() if fault == "angles in bfloat16" else angle
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones(()), angle)).flatten(-2).to(x.dtype)

    return turn
