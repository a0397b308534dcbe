"""`kvrelay cache`: the disk and remote tiers, and the caches of a running cluster."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from pydantic import ByteSize

from kv_cache.tiers.settings import TierSettings
from kvrelay.options import with_settings
from kvrelay.output import AsJson, CommandError, print_table, printable
from kvrelay.proxy_client import ProxyClient
from kvrelay.settings import ControlSettings

if TYPE_CHECKING:
    from kv_cache.tiers.admin import TierSummary

_FOR_NODES = (
    "cpu_cache",
    "disk_cache_size",
    "remote_cache_size",
    "remote_cache_ttl",
    "cache_key_file",
    "cache_staging_size",
)

app = typer.Typer(no_args_is_help=True, help="Look at or empty the caches.")


@app.command()
@with_settings(omit=_FOR_NODES)
def stats(settings: TierSettings, as_json: AsJson = False) -> None:
    """Count kvrelay's entries, of any model."""
    from kv_cache.tiers.admin import cache_stats

    _show(cache_stats(settings), "entries", as_json)


@app.command()
@with_settings(omit=_FOR_NODES)
def clear(settings: TierSettings, as_json: AsJson = False) -> None:
    """Remove kvrelay's entries, and nothing else. Nodes may keep running."""
    from kv_cache.tiers.admin import cache_clear

    _show(cache_clear(settings), "removed", as_json)


@app.command()
@with_settings()
def reset(
    settings: ControlSettings,
    tiers: Annotated[bool, typer.Option("--tiers", help="Empty all their tiers, too.")] = False,
) -> None:
    """Have the nodes of a running cluster forget the KV in their paged caches."""
    path = f"/reset_prefix_cache?reset_external={tiers}"
    answer = ProxyClient(settings).call("POST", path, seconds=90)
    print(printable(f"Reset {', '.join(answer['nodes']) or 'no node'}."))
    if failures := answer["failures"]:
        raise CommandError("; ".join(f"{node}: {why}" for node, why in failures.items()))


def _show(reports: list["TierSummary"], counted: str, as_json: bool) -> None:
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(reports)).decode())
    elif reached := [report for report in reports if not report.error]:
        print_table(
            ("tier", counted, "size", "location"),
            [
                (r.tier, r.entries, ByteSize(r.bytes_used).human_readable(), r.location)
                for r in reached
            ],
        )
    if errors := [f"{report.location}: {report.error}" for report in reports if report.error]:
        raise CommandError("; ".join(errors))
