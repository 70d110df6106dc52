"""The context in which any decoder is loaded or called."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from .adapters import AdapterError, Misbehaviour
from .adapters.errors import describe, is_out_of_memory
from .adapters.monitoring import CallTimeout, Monitor, monitor_calls
from .adapters.randomness import seeded
from .errors import DecoderCheckError
from .halting import CallHalted
from .options import DEFAULT_TIMEOUT
from .reference import SpecError


@contextmanager
def isolated(timeout: float | None = DEFAULT_TIMEOUT, subject: str | None = None, activity: str = "") -> Iterator[None]:
    """Leaves the caller's generators and modes alone, and turns lower layers' errors into the public one.

    A call that outlasts `timeout` seconds raises `CallHalted`, which names the `subject` and the `activity`.
    """
    monitor = Monitor(timeout or 0, subject, activity and f", {activity},")
    try:
        with monitor_calls(monitor) if timeout else nullcontext(), seeded(0), torch.inference_mode(False):
            yield
    except CallTimeout:
        if monitor.hang is None:
            raise  # an enclosing monitor's
        call, outcome = monitor.hang
        raise CallHalted(call.description, outcome, call.subject, is_hang=True) from None
    except (AdapterError, SpecError) as error:
        if monitor.first_exit:  # which is why the decoder could not be driven
            call, outcome = monitor.first_exit
            raise CallHalted(call.description, outcome, call.subject) from error
        raise DecoderCheckError(str(error)) from error
    except (SystemExit, Misbehaviour) as error:
        raise DecoderCheckError(f"The decoder cannot be checked: {describe(error)}.") from error
    except Exception as error:
        if is_out_of_memory(error) and not isinstance(error, DecoderCheckError):
            raise DecoderCheckError(
                f"Memory ran out. Free some, or check a smaller model. {describe(error)}"
            ) from error
        raise
