"""The peak memory of checking a large Llama with random weights, against that of running it."""

import argparse
import resource
import subprocess
import sys
import time

TARGET = 1.5
_FIELDS = ("num_hidden_layers", "intermediate_size", "num_key_value_heads", "vocab_size", "tie_word_embeddings")
SHAPES = {
    "tinyllama": dict(zip(_FIELDS, (22, 5632, 4, 32_000, False), strict=True)),
    "llama3.2": dict(zip(_FIELDS, (16, 8192, 8, 128_256, True), strict=True)),
}


def peak_of(task: str, arguments: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    import decodercheck

    config = LlamaConfig(hidden_size=2048, num_attention_heads=32, **SHAPES[arguments.shape])
    torch.set_default_dtype(getattr(torch, arguments.dtype))
    model = AutoModelForCausalLM.from_config(config).eval()
    torch.set_default_dtype(torch.float32)
    start = time.process_time()
    if task == "run":
        with torch.no_grad():
            model(torch.zeros(1, 70, dtype=torch.long))
        said = f"{model.num_parameters() / 1e9:.2f} billion weights"
    else:
        report = decodercheck.check(model, profile=arguments.profile, save_to=None)
        assert report, report
        said = str(report).splitlines()[-1]
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, f"{said} ({time.process_time() - start:.0f} s of CPU)")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="tinyllama")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--profile", default="quick")
    parser.add_argument("--task", choices=["run", "check"], help="measure this one, in this process")
    if (arguments := parser.parse_args()).task:
        peak_of(arguments.task, arguments)
        return 0
    peaks = []
    for task in ("run", "check"):
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--task={task}"]
        peak, _, said = subprocess.check_output(command, text=True).partition(" ")
        peaks.append(int(peak))
        print(f"{task}: {int(peak) / 2**20:.2f} GiB; {said.strip()}", flush=True)
    print(f"ratio {peaks[1] / peaks[0]:.2f} (target {TARGET})")
    return int(peaks[1] > TARGET * peaks[0])


if __name__ == "__main__":
    sys.exit(main())
