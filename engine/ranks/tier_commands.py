"""Carries out the commands that concern a rank's tiers."""

from concurrent.futures import Executor, Future

from engine.ranks import commands
from engine.ranks.commands import Command, Result, result_of
from kv_cache.tiers.tier_set import TierSet


def handle_tiers(tiers: TierSet, compute: Executor, command: Command) -> Future[Result]:
    """Start a tier command. Only `Flush` waits for the steps; the others run beside them."""
    match command:
        case commands.LookUp(tier, refs):
            return result_of(tiers.look_up(tier, refs), lambda found: Result(present=found))
        case commands.Fetch(tier, refs):
            return result_of(tiers.load(tier, refs), lambda got: Result(got.cause, count=got.count))
        case commands.Store(refs, stamp, confirmed=True):
            return result_of(tiers.store_confirmed(refs, stamp), Result)
        case commands.Store(refs, stamp):
            return result_of(tiers.store(refs, stamp))
        case commands.GetTierStats():
            return _at_once(Result(tiers=tiers.stats()))
        case commands.GetTierReports(doubts):
            return _at_once(Result(reports=tiers.reports(doubts)))
        case commands.EmptyHostTier():
            return result_of(tiers.empty_host())
        case commands.Flush():
            return result_of(compute.submit(tiers.close))
        case _:
            raise TypeError(f"{type(command).__name__} is no tier command")


def _at_once(result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future
