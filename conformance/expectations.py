"""What the user expects of one subject's results: known failures, required laws and a baseline."""

from collections.abc import Sequence

from .baseline import Earlier
from .laws import matches
from .options import Options
from .reports import Result


class Expectations:
    def __init__(self, options: Options, name: str, earlier: Earlier | None) -> None:
        self.options, self.name, self.earlier = options, name, earlier

    @property
    def notes(self) -> list[str]:
        if self.options.baseline and not self.earlier:
            return [f"It is not in {self.options.baseline}, so every failure is new."]
        if self.earlier and self.earlier.subject.name != self.name:
            return [f"Its baseline is {self.earlier.subject.name}, in {self.earlier.file}."]
        return []

    def reason_to_fail(self, law: str) -> str | None:
        return next((reason for glob, reason in self.options.xfail.items() if matches(law, [glob])), None)

    def judge(self, result: Result, *, requirement: str | None, prompts: Sequence[int] = ()) -> Result:
        """`requirement` says why the law must not be skipped.

        `prompts` are those of a benchmark, whose check is quick and may not reach a known failure.
        """
        expected, profile = self.reason_to_fail(result.law), self.options.profile
        if expected and result.status == "fail":
            result.status, result.reason = "xfail", expected
        elif expected and result.status == "pass" and not prompts:
            result.status = "fail"
            result.reason = f"It was expected to fail ({expected}), but it holds. Remove the stale expectation."
        elif result.status == "skip" and requirement:
            result.status, result.reason = "error", f"{requirement} {result.reason}"
        if not self.earlier or (prompts and result.status != "fail" and self.earlier.looked_further(profile, prompts)):
            return result
        return self.earlier.judge(result, profile)
