"""Turns `async def benchmark(report, ...options)` into a command that prints and saves."""

import asyncio
import dataclasses
import inspect
import re
import signal
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Option
from typer.core import TyperGroup

from benchmarks.errors import BenchError

if TYPE_CHECKING:
    from benchmarks.report.results import Report

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAVE_SECONDS = 30
SECRET_OPTIONS = {"api_key", "header"}
PLAIN: dict[str, Any] = {
    "add_completion": False,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
}

Benchmark = Callable[..., Awaitable[None]]
Model = Annotated[str, Option(help="A Hugging Face id or a folder.")]
Rounds = Annotated[int, Option(min=1, help="How often each figure is measured.")]
Length = Annotated[int, Option(min=2, help="In tokens.")]
Count = Annotated[int, Option(min=1)]


@dataclasses.dataclass
class Output:
    result_dir: Annotated[Path, Option(help="Where the JSON and HTML go.")] = Path("bench-results")
    result_filename: Annotated[
        str | None, Option(help="Their name. Default: the benchmark and the time.")
    ] = None
    save_result: Annotated[bool, Option(help="Write the JSON and the HTML.")] = True
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown; save plots as SVG.")] = (
        False
    )


def with_subcommands(
    program: str, name: str, benchmark: Benchmark, modules: dict[str, str], prefix: str = ""
) -> typer.Typer:
    """`kvrelay PROGRAM`, which runs `benchmark` unless a subcommand follows.

    A subcommand is the function `run` of one of `modules`, which is imported only when it is
    asked for. Its results are saved under `prefix` and its name.
    """

    class Group(TyperGroup):
        def list_commands(self, ctx: Any) -> list[str]:
            return [*modules, *super().list_commands(ctx)]

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            if cmd_name not in modules:
                return super().get_command(ctx, cmd_name)
            run, one = import_module(modules[cmd_name]).run, typer.Typer(**PLAIN)
            one.command(cmd_name)(command(prefix + cmd_name, run, program))
            return typer.main.get_command(one)

        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            """Accept vLLM's `--goodput ttft:500 tpot:50`, where one flag takes several values."""
            joined: list[str] = []
            for arg in args:
                if joined[-2:-1] == ["--goodput"] and re.fullmatch(r"\w+:\S*", arg):
                    joined[-1] += f" {arg}"
                else:
                    joined.append(arg)
            return super().parse_args(ctx, joined)

    app = typer.Typer(cls=Group, **PLAIN)
    app.callback(invoke_without_command=True)(command(name, benchmark, program))
    return app


def command(name: str, benchmark: Benchmark, program: str = "bench") -> Callable[..., None]:
    """Each parameter becomes an option. One whose type is a dataclass becomes one per field."""
    _report, *own = inspect.signature(benchmark).parameters.values()
    groups = {p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)}
    plain = [p for p in own if p.name not in groups]

    def fields(group: Any) -> list[inspect.Parameter]:
        return list(inspect.signature(group).parameters.values())

    def run(ctx: typer.Context, **given: Any) -> None:
        if other := ctx.invoked_subcommand:
            sources = (ctx.get_parameter_source(key) for key in given)
            if any(source and source.name == "COMMANDLINE" for source in sources):
                refuse(program, f"Options before `{other}` would be ignored: put them after it.")
            return

        def build(group: Any) -> Any:
            return group(**{field.name: given[field.name] for field in fields(group)})

        hidden = SECRET_OPTIONS | {field.name for field in fields(Output)}
        settings = {key: publishable(given[key]) for key in given if key not in hidden}
        try:
            options = {p.name: given[p.name] for p in plain}
            options |= {key: build(group) for key, group in groups.items()}
            _execute(name, benchmark, options, settings, build(Output))
        except (BenchError, OSError) as error:
            refuse(program, str(error))
        except asyncio.CancelledError:
            raise typer.Exit(128 + signal.SIGTERM) from None

    ctx = inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    flat = [ctx, *plain, *(f for group in (*groups.values(), Output) for f in fields(group))]
    signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    run.__doc__ = benchmark.__doc__
    return run


def refuse(program: str, message: str) -> NoReturn:
    typer.echo(f"kvrelay {program}: {message}", err=True)
    raise typer.Exit(2)


def publishable(value: Any) -> Any:
    """A setting without this machine's paths, or a URL's password and query."""
    if isinstance(value, list | tuple):
        return [publishable(item) for item in value]
    if isinstance(value, Path):
        return value.name
    if isinstance(value, str):
        value = re.sub(r"(://)(?:[^/\s]*@)?([^?\s]*)\S*", r"\1\2", value)
        return re.sub(r"(?<![^\s=])(?:~|\.\.?)?/(?!v1/)(?:\S*/)?(?=[^\s/])", "", value)
    return str(value) if value == float("inf") else value


def allow_many_sockets() -> None:
    """Each stream takes one."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _execute(
    name: str,
    benchmark: Benchmark,
    options: dict[str, Any],
    settings: dict[str, Any],
    output: Output,
) -> None:
    import uvloop
    from msgspec import structs

    from benchmarks import machine
    from benchmarks.report.results import Report, save_json

    now, start = datetime.now(UTC), time.monotonic()
    report = Report(
        benchmark=name,
        started=now.isoformat(timespec="seconds"),
        machine=machine.describe(),
        versions=machine.versions(),
        settings=settings,
    )
    stem = (output.result_filename or f"{name}-{now:%Y%m%d-%H%M%S}").removesuffix(".json")
    path = output.result_dir / f"{stem}.json"
    if output.save_result:
        path.parent.mkdir(parents=True, exist_ok=True)  # fail before the run, not after it
    allow_many_sockets()

    async def save_meanwhile() -> None:
        """Keeps the measurements of a long run, should its process be killed."""
        while output.save_result:
            await asyncio.sleep(SAVE_SECONDS)
            if report.data or report.all_tables:
                save_json(structs.replace(report, cut_short=True), path)

    async def main() -> None:
        saving = asyncio.ensure_future(save_meanwhile())
        task = asyncio.ensure_future(benchmark(report, **options))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        try:
            await task
        except* BenchError as group:
            raise group.exceptions[0] from None
        finally:
            saving.cancel()

    try:
        uvloop.run(main())
    except BaseException:
        report.cut_short = True
        report.warn("The run was cut short. This is what it had measured by then.")
        raise
    finally:
        report.seconds = time.monotonic() - start
        if report.all_tables or report.data or not report.cut_short:
            _publish(report, output, path)


def _publish(report: "Report", output: Output, path: Path) -> None:
    from benchmarks.report import page
    from benchmarks.report.results import markdown, print_tables, save_json, stderr

    images = []
    if output.save_result:
        save_json(report, path)
        images = page.draw(report)
        path.with_suffix(".html").write_text(page.render(report, images), encoding="utf-8")
        stderr.print(f"Saved {path} and {path.with_suffix('.html')}")
    if output.markdown:
        typer.echo(markdown(report))
        for number, (title, image) in enumerate(images, 1):
            (file := path.with_name(f"{path.stem}-{number}.svg")).write_bytes(image)
            typer.echo(f"\n![{title}]({file.name})")
    else:
        print_tables(report)
