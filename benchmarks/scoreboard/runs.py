"""One fault, put before decodercheck and the peers."""

import zlib
from functools import cache, partial

import torch

from decodercheck.faults import FAULTS as CATALOGUE

from . import peers
from .faults import FAULTS
from .hosts import HOSTS
from .rows import checked

CATALOGUE_LAYERS = 2


def faults_of(is_catalogue):
    return CATALOGUE if is_catalogue else FAULTS


def layer_of(name, is_catalogue):
    return zlib.crc32(name.encode()) % CATALOGUE_LAYERS if is_catalogue else FAULTS[name].layer


def run(job):
    fault = faults_of(job["catalogue"])[job["fault"]]
    row = _of_catalogue(fault, job) if job["catalogue"] else _of_planted(fault, job)
    return row | {"right_cause": fault.cause and fault.cause.name}


def _of_catalogue(fault, job):
    torch.manual_seed(job["seed"])
    return checked(fault.build(layer=job["layer"]), dtype=job["dtype"], seed=job["seed"])


def _of_planted(fault, job):
    host, dtype, seed, mode = fault.host, job["dtype"], job["seed"], job["spec"]
    host_name = next(name for name, each in HOSTS.items() if each is host)
    build = partial(fault.build, job["layer"], seed)
    given = {"with": {"spec": host.spec}, "without": {}, "against": {"against": host.build(seed)}}[mode]
    row = checked(build(), dtype=dtype, seed=seed, **given)
    if host.needs_spec and mode != "with" and row["verdict"] == "fail":
        # As for the peers, what the correct twin fails too is no catch.
        row["failures"] = [each for each in row["failures"] if each["law"] not in _twin_laws(host_name, dtype, seed)]
        row["verdict"] = "fail" if row["failures"] else "fails as its twin does"
    return row | {"host": host_name, "peers": against_peers(build, host_name, dtype, seed, mode != "without")}


def against_peers(build, host_name, dtype, seed, with_twin):
    found = {}
    for peer in peers.PEERS:
        alarms = _false_alarms(peer, host_name, dtype, seed, with_twin)
        failed = peers.failures(peer, build, HOSTS[host_name], dtype, seed, with_twin)
        found[peer] = {"caught": [name for name in failed if name not in alarms], "false_alarms": alarms}
    return found


@cache
def _false_alarms(peer, host_name, dtype, seed, with_twin):
    host = HOSTS[host_name]
    return peers.failures(peer, partial(host.build, seed), host, dtype, seed, with_twin)


@cache
def _twin_laws(host_name, dtype, seed):
    return {each["law"] for each in checked(HOSTS[host_name].build(seed), dtype=dtype, seed=seed)["failures"]}
