"""What a node asks of its ranks beside its steps, for a split prompt or a drafter."""

from engine.draft_plan import Bundle
from engine.parcels import Parcel
from engine.ranks.commands import Command


class Pack(Command):
    """Fill parcels or bundles. It runs beside the steps, so no peer waits for one of those."""

    parcels: list[Parcel] = []
    bundles: list[Bundle] = []
