"""Sharded decoders that go wrong, or right, in ways that the example does not. Run as a script by every rank."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import parallel
from parallel import SequenceParallelAttention, SequenceParallelGPT, by_heads, gathered, twin
from torch.nn import functional

import decodercheck
from decodercheck.checker import Checker
from decodercheck.options import Options


def after(model, path, change):
    model.get_submodule(path).register_forward_hook(lambda module, args, output: change(output))
    return model


def raises_on_one_rank():
    def crash(x):
        return x[:, :, 1000] if dist.get_rank() == 1 and x.shape[1] == 1 else x

    return after(by_heads(), "blocks.1.norm1", crash)


def skips_a_collective_on_one_rank():
    def meet(x):
        if x.shape[1] > 8 and dist.get_rank() == 0:
            dist.all_reduce(torch.ones(3))

    return after(by_heads(), "norm", meet)


def wrong_on_one_rank():
    return after(by_heads(), "head", lambda logits: logits * (1 + dist.get_rank()))


def hangs_on_one_rank():
    return after(by_heads(), "norm", lambda x: signal.pause() if dist.get_rank() and Path("hang").exists() else x)


def start_the_hang(law, done, total):
    if done:
        Path("hang").touch()
        os.environ["DECODERCHECK_RANK_TIMEOUT"] = "1"


def cannot_be_built_on_one_rank():
    if dist.get_rank() == 1:
        raise FileNotFoundError("shard-1.pt")
    dist.barrier()
    return by_heads()


class RingAttention(SequenceParallelAttention):
    def attend(self, q, k, v):
        rank, ranks = dist.get_rank(), dist.get_world_size()
        held = {rank: torch.stack([k, v])}
        for turn in range(1, ranks):
            sent, got = held[(rank - turn + 1) % ranks], torch.empty_like(held[rank])
            moves = [dist.P2POp(dist.isend, sent, (rank + 1) % ranks), dist.P2POp(dist.irecv, got, (rank - 1) % ranks)]
            for work in dist.batch_isend_irecv(moves):
                work.wait()
            held[(rank - turn) % ranks] = got
        k, v = torch.cat([held[each] for each in range(ranks)], 3)
        own = torch.arange(q.shape[2]) * ranks + rank
        keys = torch.cat([own - rank + each for each in range(ranks)])
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=keys <= own[:, None])


class StripedGPT(SequenceParallelGPT):
    """It takes only whole shards, and a position past its table raises on one rank alone."""

    def forward(self, tokens):
        rank, ranks = dist.get_rank(), dist.get_world_size()
        assert tokens.shape[1] % ranks == 0
        x = self.tokens(tokens[:, rank::ranks]) + self.positions(torch.arange(rank, tokens.shape[1], ranks))
        for block in self.blocks:
            x, _ = block(x, None)
        return gathered(self.head(self.norm(x))[:, :, None], 2).flatten(1, 2)


def ring():
    model = twin(StripedGPT)
    for block in model.blocks:
        block.attention = RingAttention(block.attention)
    return model


class UlyssesAttention(SequenceParallelAttention):
    """It trades positions for heads, and back."""

    def attend(self, q, k, v):
        def traded(x, cut, joined):
            sent = torch.stack(x.chunk(dist.get_world_size(), cut)).contiguous()
            dist.all_to_all_single(got := torch.empty_like(sent), sent, async_op=True).wait()
            return torch.cat(list(got), joined)

        whole = (traded(each, 1, 2) for each in (q, k, v))
        return traded(functional.scaled_dot_product_attention(*whole, is_causal=True), 2, 1)


def ulysses():
    model = twin(SequenceParallelGPT)
    for block in model.blocks:
        block.attention = UlyssesAttention(block.attention)
    return model


def trades_unequal_parts():
    def trade(x):
        if x.shape[1] > 8:
            dist.all_to_all_single(*torch.ones(2, 2 + 2 * dist.get_rank()))

    return after(by_heads(), "norm", trade)


def by_dtensors():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = twin(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        parallelize_module(block.mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return parallelize_module(model, mesh, {"head": ColwiseParallel(use_local_output=False)})


class SplitTable(torch.nn.Embedding):
    def forward(self, tokens):
        rows = tokens - dist.get_rank() * self.num_embeddings
        held = (rows >= 0) & (rows < self.num_embeddings)
        x = super().forward(rows * held) * held[..., None]
        dist.all_reduce(x)
        return x


def by_vocabulary():
    model = twin()
    model.tokens = SplitTable.from_pretrained(model.tokens.weight.chunk(dist.get_world_size())[dist.get_rank()])
    return model


def starts_its_own_group():
    dist.init_process_group("gloo")
    return parallel.by_heads_with_fault()


def run(name, against="twin", **options):
    known = vars(parallel) | globals()
    try:
        report = decodercheck.check(known[name], against=known[against], profile="quick", **options)
        return report.model_dump(mode="json")
    except decodercheck.DecoderCheckError as error:
        return {"verdict": "raised", "error": str(error)}


if __name__ == "__main__":
    outcomes = {name: run(**given) for name, given in json.loads(sys.argv[1]).items()}
    try:
        Checker(by_heads, Options())  # as the pytest plugin does
    except decodercheck.DecoderCheckError as error:
        outcomes["unkept"] = str(error)
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    Path(f"rank{dist.get_rank()}.pid").write_text(str(os.getpid()))
    last = {"hung": run("hangs_on_one_rank", laws=["shape.output", "parity.forward"], progress=start_the_hang)}
    if dist.get_rank() == 0:
        Path("last.json").write_text(json.dumps(last | {"alone": run("twin", laws="shape.output")}))
        sys.exit(2)
