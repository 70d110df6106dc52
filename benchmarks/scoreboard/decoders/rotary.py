"""Rotary positions, by complex numbers or by cosines and sines."""

import math

import torch
from torch import nn


class Rotary(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args = args

    def forward(self, q, k, positions):
        theta = self.theta(positions, self.inv_freq(self.length(positions)).to(q.device))[:, None]
        return self.turn(q, theta), self.turn(k, theta)

    def length(self, positions):
        return int(positions.max()) + 1 if self.args.rope_scaling == "dynamic" else None

    def base(self):
        return self.args.rope_theta

    def dim(self):
        return int(self.args.head_dim * self.args.partial_rotary_factor)

    def unscaled(self, base):
        return 1.0 / base ** (torch.arange(0, self.dim(), 2).float() / self.dim())

    def inv_freq(self, length):
        a, base, dim = self.args, self.base(), self.dim()
        if a.rope_scaling == "dynamic" and length > a.original_max_seq_len:
            base *= (1 + a.rope_factor * (length / a.original_max_seq_len - 1)) ** (dim / (dim - 2))
        inv_freq = self.unscaled(base)
        if a.rope_scaling != "yarn":
            return inv_freq

        def pair_that_turns(times):
            return dim / 2 * math.log(a.original_max_seq_len / (math.tau * times), base)

        low, high = max(0, math.floor(pair_that_turns(32))), min(dim - 1, math.ceil(pair_that_turns(1)))
        ramp = ((torch.arange(dim // 2).float() - low) / (high - low)).clamp(0, 1)
        return inv_freq * (1 - ramp) + inv_freq / a.rope_factor * ramp

    def mscale(self):
        return 0.1 * math.log(self.args.rope_factor) + 1 if self.args.rope_scaling == "yarn" else 1.0

    def theta(self, positions, inv_freq):
        return positions.float().unsqueeze(-1) * inv_freq

    def turn(self, x, theta):
        turned = (self.by_complex if self.args.interleaved else self.by_halves)(x[..., : self.dim()], theta)
        return torch.cat((turned, x[..., self.dim() :]), dim=-1)

    def by_complex(self, x, theta):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2).contiguous())
        cis = torch.polar(torch.full_like(theta, self.mscale()), theta)
        return torch.view_as_real(pairs * cis).flatten(-2).type_as(x)

    def by_halves(self, x, theta):
        theta = torch.cat((theta, theta), dim=-1)
        cos, sin = (theta.cos() * self.mscale()).type_as(x), (theta.sin() * self.mscale()).type_as(x)
        return x * cos + self.quarter_turn(x) * sin

    def quarter_turn(self, x):
        half = x.size(-1) // 2
        return torch.cat((-x[..., half:], x[..., :half]), dim=-1)
