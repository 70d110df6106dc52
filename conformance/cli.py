"""The command line. torch is imported only once a command needs it."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .commands import give_up, or_give_up, reported
from .errors import DecoderCheckError
from .options import DEFAULT_FOLDER, DEFAULT_TIMEOUT
from .outputs import KINDS, Outputs
from .ranks import on_first_rank

if TYPE_CHECKING:
    from .reports import Report
    from .reports.comparison import Comparison
    from .reports.identity import Identity
    from .runner import Progress

app = typer.Typer(
    help="Tells you whether your Transformer decoder is right.\n\n"
    "Exit codes: 0 it conforms, 1 a law is broken or it has slowed, 2 it could not be checked.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_MODULE = "file.py:factory, package.module:factory, hf:NAME_OR_FOLDER, hf-tiny:NAME_OR_FOLDER or reference:PRESET"
_FILE = "impl.cu, .cpp, .c or .so, model.onnx or an export's folder, with any settings as FILE,key=value"
_NOT_KEYWORDS = ("target", "targets", "output", *KINDS)
Target = Annotated[str, typer.Argument(metavar="TARGET", help=f"{_MODULE}; or {_FILE}.")]
Checked = Annotated[str, typer.Argument(metavar="TARGET", help=f"{_MODULE}; {_FILE}; or a folder that record wrote.")]
Against = Annotated[
    str | None, typer.Option(metavar="TARGET", help="A decoder that it should equal, such as its source.")
]
JsonFile = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the report as JSON.")]
HtmlFile = Annotated[Path | None, typer.Option("--html", dir_okay=False, help="Write it as one page.")]
JunitFile = Annotated[Path | None, typer.Option("--junit", dir_okay=False, help="Write it as JUnit XML.")]
MarkdownFile = Annotated[Path | None, typer.Option("--markdown", dir_okay=False, help="Write it as Markdown.")]
Baseline = Annotated[Path | None, typer.Option(metavar="FILE", help="An earlier --json. Fail only on what is worse.")]
Dtype = Annotated[str | None, typer.Option(help="float32, float16, bfloat16 or float64.")]
SpecName = Annotated[str | None, typer.Option(metavar="FILE|PRESET", help="The architecture it should have.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda; by default, where the decoder is.")]
Profile = Annotated[str, typer.Option(metavar="quick|default|thorough", help="How hard to look.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same report.")]
Laws = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Run only these laws. Repeatable.")]
Required = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Exit 2 if these are skipped.")]
Xfail = Annotated[list[str] | None, typer.Option(metavar="GLOB=REASON", help="Laws known to fail.")]
Inputs = Annotated[Path | None, typer.Option(metavar="FILE", help="Your own text or token ids, one a line.")]
MaxLength = Annotated[int | None, typer.Option(metavar="N", help="The longest sequence to try.")]
Sdpa = Annotated[str | None, typer.Option(metavar="math|flash|efficient|cudnn", help="PyTorch's attention backend.")]
Sanitize = Annotated[bool, typer.Option("--sanitize", help="Run native code under its sanitizer.")]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help=f"The longest that one call may take; {DEFAULT_TIMEOUT:g} by default."),
]
CallerPassesMask = Annotated[
    bool, typer.Option("--caller-passes-mask", help="Every caller passes the causal mask, so the laws do too.")
]
SaveTo = Annotated[Path, typer.Option(metavar="FOLDER", help="Where counterexamples go.")]


@app.command()
@on_first_rank
def check(
    context: typer.Context,
    target: Checked,
    against: Against = None,
    spec: SpecName = None,
    dtype: Dtype = None,
    device: Device = None,
    profile: Profile = "default",
    seed: Seed = 0,
    law: Laws = None,
    require: Required = None,
    xfail: Xfail = None,
    inputs: Inputs = None,
    max_length: MaxLength = None,
    sdpa: Sdpa = None,
    sanitize: Sanitize = False,
    timeout: Timeout = None,
    caller_passes_mask: CallerPassesMask = False,
    baseline: Baseline = None,
    json: JsonFile = None,
    html: HtmlFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    save_to: SaveTo = Path(DEFAULT_FOLDER),
) -> None:
    """Run the laws on a decoder or a kernel."""

    def run(progress: "Progress") -> "Report":
        from . import runner

        return runner.check(target, progress=progress, **_keywords(context))

    raise typer.Exit(reported(run, _outputs(context), profile, seed).exit_code)


@app.command()
def export(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="TARGET", help=f"{_MODULE}.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Such as model.onnx.")],
    dtype: Annotated[str | None, typer.Option(help="float32 or float16.")] = None,
    device: Annotated[str | None, typer.Option(help="Where to check the graph: cpu or cuda.")] = None,
    cache: Annotated[bool, typer.Option(help="Take and return the KV cache, if the decoder has one.")] = True,
    spec: SpecName = None,
    profile: Profile = "default",
    seed: Seed = 0,
    law: Laws = None,
    require: Required = None,
    xfail: Xfail = None,
    inputs: Inputs = None,
    max_length: MaxLength = None,
    timeout: Timeout = None,
    caller_passes_mask: CallerPassesMask = False,
    json: JsonFile = None,
    html: HtmlFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    save_to: SaveTo = Path(DEFAULT_FOLDER),
) -> None:
    """Export a PyTorch decoder to ONNX, then run the laws and parity on the graph."""

    def run(progress: "Progress") -> "Report":
        from . import exporting

        return exporting.export(target, output, progress=progress, **_keywords(context))

    raise typer.Exit(reported(run, _outputs(context), profile, seed).exit_code)


@app.command()
def record(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The decoder that was ported: any TARGET of check.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder, or an earlier recording.")
    ],
    device: Device = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same cases.")] = 0,
    inputs: Inputs = None,
    max_length: MaxLength = None,
) -> None:
    """Write cases and their truth, for a port in any language. Then: check DIR."""
    from .reports.wording import printable

    def run(progress: "Progress") -> str:
        from .recording import writing

        options: dict[str, Any] = {"device": device, "seed": seed, "inputs": inputs, "max_length": max_length}
        return writing.record(source, output, progress=progress, **options).instructions(output)

    typer.echo(printable(or_give_up(run)))


@app.command()
def bench(
    context: typer.Context,
    targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help="As for check. They take turns.")],
    batch: Annotated[list[str] | None, typer.Option(metavar="N", help="Rows; 1 by default. Such as 1,8.")] = None,
    prompt: Annotated[list[str] | None, typer.Option(metavar="N", help="Tokens; 16,64,256 by default.")] = None,
    baseline: Baseline = None,
    gate: Annotated[
        bool | None,
        typer.Option(help="Fail on a slowdown. By default, of the second of two targets, or against --baseline."),
    ] = None,
    max_slowdown: Annotated[float, typer.Option(metavar="PERCENT", help="Where the gate draws the line.")] = 5,
    max_seconds: Annotated[
        float, typer.Option(metavar="SECONDS", help="When a row may stop with a wide interval.")
    ] = 10,
    threads: Annotated[int | None, typer.Option(metavar="N", help="By default, torch's, less busy cores.")] = None,
    against: Against = None,
    spec: SpecName = None,
    dtype: Dtype = None,
    device: Device = None,
    sdpa: Sdpa = None,
    law: Laws = None,
    xfail: Xfail = None,
    timeout: Timeout = None,
    caller_passes_mask: CallerPassesMask = False,
    json: JsonFile = None,
    html: HtmlFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    save_to: SaveTo = Path(DEFAULT_FOLDER),
) -> None:
    """Time prefill and decoding, after a quick check, and fail on a slowdown."""

    def run(progress: "Progress") -> "Report":
        shapes: dict[str, Any] = {"batch": _numbers("--batch", batch), "prompt": _numbers("--prompt", prompt)}
        from . import benchmarking

        return benchmarking.bench(*targets, progress=progress, **_keywords(context) | shapes)

    raise typer.Exit(reported(run, _outputs(context), "quick").exit_code)


@app.command()
def report(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Reports that --json wrote.")],
    json: JsonFile = None,
    html: HtmlFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
) -> None:
    """Show saved runs side by side. The exit code is their verdict."""
    from .reports import merge, read_report

    def run(progress: "Progress") -> "Report":
        return merge({str(file): read_report(file) for file in files})

    raise typer.Exit(reported(run, _outputs(context, *files), runs_decoder=False).exit_code)


def _keywords(context: typer.Context) -> dict[str, Any]:
    """A command's options, as the Python API takes them."""
    given = {name: value for name, value in context.params.items() if name not in _NOT_KEYWORDS}
    given["laws"], given["xfail"] = given.pop("law") or (), dict(e.partition("=")[::2] for e in given["xfail"] or ())
    return given | ({"require": given["require"] or ()} if "require" in given else {})


def _numbers(option: str, given: Sequence[str] | None) -> list[int]:
    try:
        return [int(number) for each in given or () for number in each.split(",")]
    except ValueError:
        raise DecoderCheckError(f"{option} is {' '.join(given or ())!r}. Give whole numbers, such as 1,8.") from None


def _outputs(context: typer.Context, *inputs: Path) -> Outputs:
    given = context.params
    try:
        read = [*inputs, *map(given.get, ("baseline", "spec", "inputs", "output"))]
        return Outputs({kind: given[kind] for kind in KINDS}, read)
    except DecoderCheckError as error:
        give_up(str(error))


@app.command()
@on_first_rank
def replay(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A counterexample that check saved.")],
    target: Annotated[str | None, typer.Option("--target", metavar="TARGET", help="Instead of the saved one.")] = None,
    against: Against = None,
    timeout: Timeout = None,
    json: JsonFile = None,
    html: HtmlFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
) -> None:
    """Run one saved counterexample again."""

    def run(progress: "Progress") -> "Report":
        from . import replaying

        return replaying.replay(file, target, against=against, timeout=timeout)

    raise typer.Exit(reported(run, _outputs(context, file), "replay").exit_code)


@app.command()
def identify(
    target: Target,
    against: Annotated[str | None, typer.Option(metavar="TARGET", help="Say how it differs from this one.")] = None,
) -> None:
    """Say how a decoder is called and built, and give its spec. No law runs."""
    from rich.console import Console

    def run(progress: "Progress") -> "Identity | Comparison":
        from . import identifying

        return identifying.identify(target, against)

    Console(soft_wrap=True).print(or_give_up(run).render())


@app.command()
def init(target: Target) -> None:
    """Write a pytest file and a GitHub Actions workflow for a decoder. Nothing is overwritten."""
    from .reports.wording import printable

    def run(progress: "Progress") -> tuple[str, str]:
        from . import scaffolding

        scaffold = scaffolding.init(target, progress)
        return str(scaffold), " ".join(scaffold.problems)

    summary, problems = or_give_up(run)
    typer.echo(printable(summary))
    if problems:
        give_up(problems)


@app.command()
def demo() -> None:
    """Check a correct decoder and a faulty one, with no download."""
    from . import demo, runner

    typer.secho("1. A correct decoder\n", bold=True)
    correct = reported(lambda progress: runner.check(demo.correct, profile="quick", progress=progress))
    typer.secho(f"\n2. The same decoder, with a fault in layer 1\n   {demo.FAULT.description}\n", bold=True)
    faulty = reported(lambda progress: runner.check(demo.faulty, profile="quick", progress=progress))
    typer.echo("\nNow try your own: decodercheck check file.py:factory")
    raise typer.Exit(0 if (correct.verdict, faulty.verdict) == ("pass", "fail") else 2)


@app.command()
def laws() -> None:
    """List the laws."""
    from .laws import all_laws

    try:
        for each in all_laws().values():
            typer.echo(f"{each.name:<21} {each.statement}")
    except DecoderCheckError as error:
        give_up(str(error))


@app.command()
def include() -> None:
    """Print the folder that holds decodercheck.h, for a build of your own."""
    adapters = find_spec(f"{__package__}.adapters")
    assert adapters and adapters.origin
    typer.echo(Path(adapters.origin).parent / "native")
