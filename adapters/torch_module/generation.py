"""A module's own `generate` method. Its convention is proved by shapes and repeatability, never by agreement."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from .. import probing
from ..errors import AdapterError, Misbehaviour, Refused, Unsupported, describe
from ..randomness import seeded
from ..sampling import Draw, Sampler, Setting, Settings
from .drawing import DrawWatcher
from .teacher_forcing import TeacherForcing
from .tensors import tensors_in

if TYPE_CHECKING:
    from .adapter import ModuleAdapter

PromptForm = Literal["tensor", "1-D tensor", "list", "list of lists"]
_PROMPT_FORMS: tuple[PromptForm, ...] = ("tensor", "1-D tensor", "list", "list of lists")
# Either the number of new tokens or the total length.
_LENGTH = re.compile("(max_|total_|gen_|target_|output_)?(seq_?)?(len|length)|(max|total)_(total_)?tokens|num|n_new")
_COUNT = re.compile("count|n|steps|(max|n|num)_(new|(new_)?tokens(_to_generate)?|steps|gen_len)|new_tokens|max_new_len")
_STOP = re.compile("(eos|eot|stop|end)(_token)?(_ids?|_idx)?")
_SETTINGS: Mapping[Setting, tuple[str, ...]] = {
    "temperature": ("temperature", "temp"),
    "top_k": ("top_k", "topk"),
    "top_p": ("top_p", "topp"),
    "min_p": ("min_p", "minp"),
}
_SAMPLES = {"do_sample": True, "sample": True, "greedy": False}  # the value of each flag that asks for sampling
_NO_EFFECT = {  # the neutral value of each penalty
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "rep_penalty"), 1.0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0.0),
}
_STOP_TOKEN = re.compile("(eos|eot|stop|end)(_tokens?|(_token)?_(ids?|idx))|eos|eot")
_PAD_TOKEN = re.compile("pad(ding)?(_token)?(_id|_idx)?")
_ENABLES_STOP = {
    **dict.fromkeys(("min_new_tokens", "min_tokens", "min_length", "min_len"), 0),
    **dict.fromkeys(("stop_at_eos", "stop_on_eos", "early_stop", "early_stopping"), True),
    "ignore_eos": False,
}
_WANTED = "generate(prompt, max_new_tokens)"
_REMEDY = f"Offer {_WANTED} on token ids [batch, length], or write an adapter."
_PROBE_LENGTH, _PROBE_COUNT, _PROBE_PROMPTS = 2, 3, 3


@dataclass(frozen=True)
class GenerateCall:
    prompt_form: PromptForm = "tensor"
    counts_prompt: bool = False  # the count argument is the total length
    returns_prompt: bool = True
    returns_steps: bool = False  # a list has an item for each step, not for each row


class Loop:
    def __init__(self, adapter: "ModuleAdapter") -> None:
        self.adapter, method = adapter, getattr(adapter.module, "generate", None)
        if not callable(method) or not adapter.traits.vocab:
            raise Unsupported(f"The decoder has no loop of its own. Give it a {_WANTED} method.")
        parameters = list(inspect.signature(method).parameters.values())[1:]
        self.defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.names = {setting: name for setting, names in _SETTINGS.items() for name in names if name in self.defaults}
        counts = [*filter(_COUNT.fullmatch, self.defaults), *filter(_LENGTH.fullmatch, self.defaults)]
        self._is_count_guessed = not counts and any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._count = "max_new_tokens" if self._is_count_guessed else next(iter(counts), "")
        self._memory = adapter.convention.memory if adapter.convention.memory in self.defaults else None

    def get_call(self) -> GenerateCall:
        if not self.adapter.generate_calls:
            with seeded(0):
                self.adapter.generate_calls.append(self._find_call())
        return self.adapter.generate_calls[0]

    def _find_call(self) -> GenerateCall:
        self._require_known_arguments()
        ways = [self.keywords({}, samples=True), *self.ways_to_be_greedy()]
        errors = []
        for form in _PROMPT_FORMS:
            for keywords in ways:
                try:
                    return self._measure_output(form, keywords)
                except Exception as raised:
                    errors.append(raised)
        error = errors[0]
        if isinstance(error, AttributeError) and error.name == "generate":  # a wrapper passes the call on to nothing
            raise Unsupported(f"The decoder has no loop of its own. Give it a {_WANTED} method.")
        takes_text = not probing.raised_by(partial(self._invoke, "a", 1, probing.sample(self.adapter, 1)[1], ways[0]))
        if takes_text or (self._is_count_guessed and isinstance(error, TypeError)):
            raise AdapterError(f"{self.name_call(ways[0])} on token ids raised {describe(error)}. {_REMEDY}")
        raise self.classify_error(error, ways[0]) from error

    def _require_known_arguments(self) -> None:
        known = {self._count, self._memory, *self.keywords({}, samples=True)}
        required = [name for name, default in self.defaults.items() if default is inspect.Parameter.empty]
        problem = None
        if unknown := [name for name in required if name not in known]:
            problem = f"the meaning of its argument {unknown[0]} is unknown"
        elif not self._count:
            problem = "it takes no number of new tokens"
        elif self.adapter.convention.encoder or (self.adapter.traits.memory_width and not self._memory):
            problem = "it does not take both a prompt and the memory"
        if problem:
            raise AdapterError(f"generate() cannot be called: {problem}. {_REMEDY}")

    def _measure_output(self, form: PromptForm, keywords: Mapping[str, Any]) -> GenerateCall:
        """What the count means, and what is returned. Several prompts are tried, since a stop token may end one."""
        prompts, memories = probing.sample(self.adapter, _PROBE_PROMPTS, _PROBE_LENGTH)
        is_ambiguous = not _COUNT.fullmatch(self._count) or self._count in ("n", "steps", "max_steps")
        count = _PROBE_COUNT + _PROBE_LENGTH * is_ambiguous
        new_counts = []
        for index, prompt in enumerate(prompts.split(1)):
            memory = None if memories is None else memories[index : index + 1]
            with DrawWatcher():
                result = self._invoke(self._format(prompt, form), count, memory, keywords)
            tokens = self._read_tokens(result, 1)
            # A decoder that repeats its last token cannot be mistaken for this, as the prompt's tokens differ.
            returns_prompt = tokens[:, :_PROBE_LENGTH].equal(prompt)
            if not returns_prompt and tokens[:, 1 : _PROBE_LENGTH + 1].equal(prompt) and tokens.shape[1] > count:
                raise AdapterError(f"generate() puts a token of its own before the prompt. {_REMEDY}")
            new_counts.append(tokens.shape[1] - _PROBE_LENGTH * returns_prompt)
            if new_counts[-1] in (count, _PROBE_COUNT):
                return GenerateCall(
                    form, new_counts[-1] != count, returns_prompt, isinstance(result, list) and len(result) > 1
                )
        raise Misbehaviour(f"for {self._count}={count} it returned {max(new_counts)} new tokens")

    def keywords(self, settings: Settings, *, samples: bool) -> dict[str, Any]:
        """These settings, and whatever else is on by default switched off."""
        off = {"temperature": 1.0, "top_k": self.adapter.traits.vocab, "top_p": 1.0, "min_p": 0.0}
        # No token has the id -1, and a loop whose stop token has a default may not accept None.
        stops = [name for name, default in self.defaults.items() if _STOP.fullmatch(name) and default is not None]
        found: dict[str, Any] = {name: [-1] if name.endswith("ids") else -1 for name in stops}
        found |= {name: value for name, value in _NO_EFFECT.items() if self.defaults.get(name)}
        found |= {name: value == samples for name, value in _SAMPLES.items() if name in self.defaults}
        if "device" in self.defaults:
            found["device"] = self.adapter.traits.device
        for setting, name in self.names.items():
            if setting in settings or setting == "temperature" or self.defaults[name] not in (None, 0, -1):
                found[name] = settings.get(setting, off[setting])
        return found

    def ways_to_be_greedy(self) -> Iterator[dict[str, Any]]:
        if not self.names or not self.defaults.keys().isdisjoint(_SAMPLES):
            yield self.keywords({}, samples=False)
        if "temperature" in self.names:
            yield self.keywords({"temperature": 0.0}, samples=False)
        if "top_k" in self.names:
            yield self.keywords({"top_k": 1}, samples=True)

    def run(self, prompt: Tensor, count: int, memory: Tensor | None, keywords: Mapping[str, Any]) -> Tensor:
        """The new tokens."""
        call, length = self.get_call(), prompt.shape[1]
        result = self._invoke(
            self._format(prompt, call.prompt_form), count + length * call.counts_prompt, memory, keywords
        )
        tokens = self._read_tokens(result, len(prompt))[:, length * call.returns_prompt :]
        if tokens.shape[1] < count:
            raise Refused(f"generate() returned {tokens.shape[1]} of {count} new tokens, as after a stop token.")
        if tokens.shape[1] > count:
            raise Misbehaviour(f"for {count} new tokens it returned {tokens.shape[1]}")
        return tokens

    def run_ragged(
        self, prompt: Tensor, count: int, memory: Tensor | None, keywords: Mapping[str, Any]
    ) -> list[list[int]]:
        """The new tokens of each row, which a stop token may end early."""
        call, length = self.get_call(), prompt.shape[1]
        result = self._invoke(
            self._format(prompt, call.prompt_form), count + length * call.counts_prompt, memory, keywords
        )
        items = result[0] if isinstance(result, tuple) else result
        if isinstance(items, list) and not items:
            return [[] for _ in prompt]
        if isinstance(items, list) and not call.returns_steps and not isinstance(items[0], int):
            rows = [torch.as_tensor(row).flatten() for row in items]
        else:
            rows = list(self._read_tokens(result, len(prompt)))
        if len(rows) != len(prompt):
            raise Unsupported(f"generate() returned {len(rows)} sequences for {len(prompt)} prompts.")
        return [row[length * call.returns_prompt :].tolist() for row in rows]

    def _format(self, prompt: Tensor, form: PromptForm) -> Any:
        prompt = self.adapter.to_device(prompt).clone()
        if form in ("1-D tensor", "list"):
            (prompt,) = prompt
        elif form == "tensor":
            prompt = self.adapter.convention.arrange(prompt)
        return prompt.tolist() if "list" in form else prompt

    def _invoke(self, prompt: Any, count: int, memory: Tensor | None, keywords: Mapping[str, Any]) -> Any:
        adapter = self.adapter.fresh()
        given = {self._count: count, **keywords}
        if self._memory and memory is not None:
            given[self._memory] = adapter.convention.arrange(adapter.to_device(memory))
        with adapter.running(hooked=True):
            result = getattr(adapter.module, "generate")(prompt, **given)  # noqa: B009
            return list(result) if isinstance(result, Iterator) else result

    def _read_tokens(self, result: Any, batch: int) -> Tensor:
        """`[batch, n]`, from a tensor, lists of ids, or a tensor for each step."""
        tensors = [tensor.cpu() for tensor in tensors_in(result, attributes=1) if not tensor.is_floating_point()]
        if isinstance(result, list) and len(tensors) == len(result) > 0 and all(t.numel() == batch for t in tensors):
            return torch.stack([tensor.flatten() for tensor in tensors], 1).long()
        if not tensors:
            ids = result[0] if isinstance(result, tuple) else result
            if not isinstance(ids, Iterable) or isinstance(ids, str | Mapping):
                raise AdapterError(f"generate() returned {type(ids).__name__}, not token ids. {_REMEDY}")
            return torch.as_tensor(ids).reshape(batch, -1).long()
        tokens = tensors[0].T if tensors[0].ndim == 2 and self.adapter.convention.axes == "time first" else tensors[0]
        if tokens.shape[:-1] != (batch,) and (batch, tokens.ndim) != (1, 1):
            raise Misbehaviour(f"for a batch of {batch} it returned shape {list(tokens.shape)}")
        return tokens.reshape(batch, -1).long()

    def name_call(self, keywords: Mapping[str, Any]) -> str:
        return f"generate({', '.join(['prompt', self._count, *(f'{key}={value}' for key, value in keywords.items())])})"

    def classify_error(self, error: Exception, keywords: Mapping[str, Any]) -> Exception:
        return self.adapter.classify_error(
            error, self.name_call(keywords), "Accept these arguments, or write an adapter."
        )

    def accepts(self, keywords: Mapping[str, Any], batch: int = 1) -> bool:
        """Whether the simplest call runs. Many loops take one row only, or cannot take a temperature of 0."""
        prompt, memory = probing.sample(self.adapter, batch, _PROBE_LENGTH)
        with DrawWatcher() as watcher:
            error = probing.raised_by(partial(self.run, prompt, 1, memory, keywords))
        if error is None or isinstance(error, Refused):
            return True
        is_zero_refused = (
            watcher.has_divided_by_zero or isinstance(error, ZeroDivisionError) or probing.is_explicit(error)
        )
        has_zero = keywords.get(self.names.get("temperature", "")) == 0
        if batch > 1 or probing.is_not_implemented(error) or (has_zero and is_zero_refused):
            return False
        raise self.classify_error(error, keywords) from error


def greedy(adapter: "ModuleAdapter", prompt: Tensor, count: int, memory: Tensor | None) -> Tensor:
    return _run_greedy(Loop(adapter), prompt, count, memory)[0]


def _run_greedy(loop: Loop, prompt: Tensor, count: int, memory: Tensor | None) -> tuple[Tensor, dict[str, Any], bool]:
    """The new tokens, the keywords that gave them, and whether `multinomial` had to be made greedy."""
    adapter = loop.adapter
    loop.get_call()

    def run(keywords: Mapping[str, Any], rows: int, seed: int, forces_greedy: bool) -> tuple[Tensor, bool]:
        """The tokens, and whether a random number was drawn."""
        parts = [slice(row, row + rows) for row in range(0, len(prompt), rows)]
        with seeded(seed), DrawWatcher(forces_greedy=forces_greedy):
            before = _random_state(adapter)
            try:
                new = [loop.run(prompt[at], count, None if memory is None else memory[at], keywords) for at in parts]
            except Exception as error:
                raise loop.classify_error(error, keywords) from error
            return torch.cat(new), not before.equal(_random_state(adapter))

    # Every way is called, since one that raises is broken even if another works.
    ways = [(keywords, False) for keywords in loop.ways_to_be_greedy()] + [(loop.keywords({}, samples=True), True)]
    for keywords, forces_greedy in [way for way in ways if loop.accepts(way[0])]:
        rows = len(prompt) if len(prompt) > 1 and loop.accepts(keywords, probing.BATCH) else 1
        tokens, is_random = run(keywords, rows, 0, forces_greedy)
        if is_random and keywords.get(loop.names.get("top_k", "")) != 1:
            continue  # a confident decoder's draws would repeat too
        if tokens.equal(run(keywords, rows, 1, forces_greedy)[0]):
            return tokens, keywords, forces_greedy
    raise Unsupported("generate could not be made greedy. Let it take do_sample=False, temperature=0 or top_k=1.")


def _random_state(adapter: "ModuleAdapter") -> Tensor:
    device = torch.device(adapter.traits.device)
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


class ModuleSampler(Sampler):
    def __init__(self, adapter: "ModuleAdapter") -> None:
        self._loop = Loop(adapter)
        self.settings = self._loop.names.keys()

    def draw(self, prompt: Tensor, memory: Tensor | None, settings: Settings) -> Draw:
        loop = self._loop
        loop.get_call()
        keywords = loop.keywords(settings, samples=True)
        try:
            with DrawWatcher() as watcher:
                tokens = loop.run(prompt, 1, memory, keywords)
        except Exception as error:
            if len(prompt) > probing.MAX_BATCH and loop.accepts(keywords):
                raise Unsupported(f"generate() on {len(prompt)} rows raised {describe(error)}.") from error
            raise loop.classify_error(error, keywords) from error
        return watcher.draw(tokens[:, 0])

    def list_penalties(self) -> list[str]:
        if names := [name for name in _NO_EFFECT if name in self._loop.defaults]:
            return names
        raise Unsupported("generate takes no repetition_penalty, presence_penalty or frequency_penalty.")

    def record_scores(
        self, prompt: Tensor, continuation: Tensor, memory: Tensor | None, penalties: Mapping[str, float]
    ) -> Tensor:
        loop = self._loop
        loop.get_call()
        keywords = {**loop.keywords({}, samples=True), **penalties}

        def record_rows(rows: slice) -> Tensor:
            forced_tokens = continuation[rows]
            with seeded(0), TeacherForcing(forced_tokens, loop.adapter.traits.vocab or 0) as forcing:
                tokens = loop.run(prompt[rows], continuation.shape[1], _select_rows(memory, rows), keywords)
            if len(forcing.scores) != continuation.shape[1] or not tokens.equal(forced_tokens):
                raise Unsupported("generate's scores cannot be observed. Select tokens with multinomial or argmax.")
            return torch.stack(forcing.scores, 1)

        if len(prompt) > 1:
            with suppress(Exception):  # many loops, or their penalties, take one row only
                return record_rows(slice(None))
        try:
            return torch.cat([record_rows(slice(row, row + 1)) for row in range(len(prompt))])
        except Exception as error:
            raise loop.classify_error(error, keywords) from error

    def get_stop_argument(self) -> str:
        parameters = inspect.signature(getattr(self._loop.adapter.module, "generate")).parameters  # noqa: B009
        for name in filter(_STOP_TOKEN.fullmatch, self._loop.defaults):
            parameter = parameters[name]
            if not isinstance(parameter.default, str | bool) and not re.search(r"\bstr\b", str(parameter.annotation)):
                return name
        raise Unsupported("generate takes no stop token, such as eos_token_id.")

    def generate_until_stop(
        self, prompt: Tensor, count: int, memory: Tensor | None, stop_token: int, pad_token: int
    ) -> list[list[int]]:
        loop, name = self._loop, self.get_stop_argument()
        _, keywords, forces_greedy = _run_greedy(loop, prompt[:1], _PROBE_COUNT, _select_rows(memory, slice(1)))
        keywords |= {key: value for key, value in _ENABLES_STOP.items() if key in loop.defaults}
        keywords |= {
            key: pad_token for key in filter(_PAD_TOKEN.fullmatch, loop.defaults) if loop.defaults[key] is None
        }

        def run_rows(rows: slice, new_count: int, stop_value: Any) -> list[list[int]]:
            with seeded(0), DrawWatcher(forces_greedy=forces_greedy):
                return loop.run_ragged(
                    prompt[rows], new_count, _select_rows(memory, rows), keywords | {name: stop_value}
                )

        def is_accepted(rows: slice, stop_value: Any) -> bool:
            return not probing.raised_by(partial(run_rows, rows, 1, stop_value))

        values = [[stop_token], stop_token] if name.endswith("s") and name != "eos" else [stop_token, [stop_token]]
        accepted_values = [value for value in values if is_accepted(slice(1), value)]
        if not accepted_values and "_id" not in name:
            raise Unsupported(f"The argument {name} of generate takes neither a token id nor a list of them.")
        value = (accepted_values or values)[0]
        batches = [slice(None)]
        if not is_accepted(slice(None), value):
            batches = [slice(row, row + 1) for row in range(len(prompt))]
        try:
            return [tokens for rows in batches for tokens in run_rows(rows, count, value)]
        except Exception as error:
            raise loop.classify_error(error, keywords | {name: value}) from error


def _select_rows(memory: Tensor | None, rows: slice) -> Tensor | None:
    return None if memory is None else memory[rows]


def sampler(adapter: "ModuleAdapter") -> Sampler:
    return ModuleSampler(adapter)
