"""Runs commands in processes of their own, forked from one that has imported torch, which takes most of the time.

Each line in is a list of commands to run at once. Each line out is their exit codes.
"""

import gc
import json
import os
import resource
import runpy
import signal
import sys

import decodercheck.runner  # noqa: F401

SECONDS = 240


def become(*, module, arguments, folder, environment, limits, before, stdout, stderr):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for stream, path in enumerate([os.devnull, stdout, stderr]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
    signal.alarm(SECONDS)
    for kind, size in limits:
        resource.setrlimit(kind, (size, size))
    exec(before, {})
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    sys.exit()


if __name__ == "__main__":
    gc.freeze()
    for line in sys.stdin:
        children = [os.fork() or become(**command) for command in json.loads(line)]
        print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children], flush=True)
