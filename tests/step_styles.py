"""One correct decoder, with cached decoding behind methods of its own in each of the usual ways."""

import torch
from cache_styles import ROOM, Base
from styles import D, H
from torch.nn import functional


class Plain(Base):
    position_scale = 1  # 0 is a fault: cached steps restart their positions

    def forward(self, tokens):
        return self.run(tokens, torch.arange(tokens.shape[1]), lambda k, v: (k, v))

    def _extend(self, tokens, past, start=None, **mask):
        """The logits, and the keys and values so far."""
        length, present = past[0].shape[1] if past else 0, []

        def remember(*new):
            present.extend([torch.cat(pair, 1) for pair in zip(past, new, strict=True)] if past else new)
            return present

        start = length if start is None else start
        positions = start * self.position_scale + torch.arange(tokens.shape[1])
        mask = mask or {"attn_mask": torch.ones(len(positions), length + len(positions)).tril(length).bool()}
        return self.run(tokens, positions, remember, **mask), tuple(present)


class Returned(Plain):
    def decode_step(self, tokens, cache=None):
        return self._extend(tokens, cache)


class FlatToken(Plain):
    def step(self, token, state, t):
        logits, state = self._extend(token[:, None], state, t, is_causal=False)
        return state, logits[:, 0]


class UnmaskedSingleToken(Plain):
    def forward_one(self, input_ids, past_key_values=None):
        return self._extend(input_ids, past_key_values, is_causal=False)


class FilledDict(Plain):
    def decode_step(self, token, cache):
        logits, cache["kv"] = self._extend(token, cache.get("kv"))
        return logits


class Store:
    def __init__(self):
        self.kv = None

    def reset(self):
        self.kv = None

    def reorder(self, rows):
        self.kv = tuple(tensor[rows] for tensor in self.kv)


class Made(Plain):
    def init_cache(self, batch_size):
        return Store()

    def decode_step(self, token, pos, cache):
        logits, cache.kv = self._extend(token.view(-1, 1), cache.kv, pos[0])
        return logits[:, -1]


class PrefillAndDecode(Plain):
    def prefill(self, tokens):
        logits, cache = self._extend(tokens, None)
        return logits[:, -1], cache

    def decode(self, token, cache):
        return self._extend(token, cache, cache[0].shape[1])


class PrefillReturnsCache(PrefillAndDecode):
    def prefill(self, tokens):
        return [self._extend(tokens, None)[1]]

    def decode(self, token, cache):
        logits, cache[0] = self._extend(token, cache[0])
        return {"logits": logits, "cache": cache}


class ForwardPrefills(Plain):
    def forward(self, tokens, return_cache=False):
        return self._extend(tokens, None) if return_cache else super().forward(tokens)

    def decode_step(self, token, cache):
        return self._extend(token, cache, cache[0].shape[1])


class HeldInside(Plain):
    def reset_cache(self):
        self.kv = None

    def step(self, token):
        logits, self.kv = self._extend(token, self.kv)
        return logits


class HeldWithoutReset(Plain):
    kv = None

    def decode_one(self, token_id):
        logits, self.kv = self._extend(torch.tensor([[int(token_id)]]), self.kv)
        return logits[0, 0]


class Preallocated(Plain):
    def setup_cache(self, batch_size):
        self.store = torch.zeros(2, batch_size, ROOM // 2, H, D // H, dtype=self.head.weight.dtype)

    def decode_step(self, token, pos):
        def remember(k, v):
            self.store[:, :, pos] = torch.stack([k[:, 0], v[:, 0]])
            return self.store[:, :, : pos + 1]

        return self.run(token, torch.tensor([pos * self.position_scale]), remember, is_causal=False)


class SeparateKeysAndValues(Plain):
    def forward_step(self, token, k_cache=None, v_cache=None):
        logits, (keys, values) = self._extend(token, None if k_cache is None else (k_cache, v_cache))
        return logits, keys, values


class UnusualName(Plain):
    def advance(self, tokens, kv_cache=None):
        return self._extend(tokens, kv_cache)


class WholePrefix(Plain):
    def decode_step(self, tokens, cache=None):
        return self._extend(tokens[:, -1:], cache, tokens.shape[1] - 1)


class BesideCachedForward(Plain):
    def forward(self, tokens, cache=None):
        scale, self.position_scale = self.position_scale, 1
        result, self.position_scale = self._extend(tokens, cache), scale
        return result

    def decode_step(self, token, cache=None):
        return self._extend(token, cache)


class NotSteps(Plain):
    def step(self, tokens, targets):
        return functional.cross_entropy(self(tokens).mT, targets)

    def decode(self, ids):
        return " ".join(map(str, ids))

    def forward_next(self, tokens):
        return self(tokens)[:, -1]


ALL = [
    *(Returned, FlatToken, UnmaskedSingleToken, FilledDict, Made, PrefillAndDecode, PrefillReturnsCache),
    *(ForwardPrefills, HeldInside, HeldWithoutReset, Preallocated, SeparateKeysAndValues, UnusualName, WholePrefix),
]
