"""The command, in a process of its own."""

import gc
import os

from . import commands
from .cli import app
from .ranks import is_launched


def main() -> None:
    # Importing torch and transformers makes a million objects that live to the end. So search the old less often.
    gc.set_threshold(2000, 50, 10)
    commands.supervises = hasattr(os, "fork") and not is_launched()  # torchrun supervises its ranks
    app(prog_name="decodercheck")


if __name__ == "__main__":
    main()
