"""Who gets the memory for bodies when there is not enough."""

import asyncio

import pytest
from starlette.requests import Request

from api.http import intake
from protocol.errors import ApiError

MOST = 2**20
PIECE = b" " * (MOST // 4)


def small_intake():
    door = intake.Intake(MOST)
    door._max_held = 4 * MOST
    return door


class Upload:
    def __init__(self, door, *chunks, turn=None, tenant="one"):
        self.tenant = tenant
        self.events = asyncio.Queue()
        self.request = Request({"type": "http", "headers": []}, self.events.get)
        self.task = asyncio.create_task(self._read(door, turn))
        self.send(*chunks)

    async def _read(self, door, turn):
        async with door.body(self.request, self.tenant) as body:
            if turn:
                await turn.wait()
            return int(body)

    def send(self, *chunks, more=True):
        for chunk in chunks:
            self.events.put_nowait({"type": "http.request", "body": chunk, "more_body": more})

    async def finish(self):
        self.send(b"7", more=False)
        try:
            return await self.task
        except ApiError as error:
            return error.failure.status


@pytest.fixture
def clock(monkeypatch):
    """Only the test, and a wait for room, move the time on."""
    now, sleep = [0.0], asyncio.sleep

    async def wait(seconds):
        now[0] += seconds
        await sleep(0)

    monkeypatch.setattr(intake, "monotonic", lambda: now[0])
    monkeypatch.setattr(asyncio, "sleep", wait)
    return wait


async def crowd(clock):
    """Uploads that hold all the memory, and have not ended."""
    door = small_intake()
    uploads = [Upload(door, PIECE, PIECE, PIECE, PIECE[100:]) for _ in range(4)]
    uploads.append(Upload(door, b" " * 1000))
    await clock(0)
    return door, uploads


@pytest.mark.parametrize("stalled_seconds", [0, 60])
async def test_a_stalled_upload_gives_way_and_no_more_than_must(clock, stalled_seconds):
    door, stalled = await crowd(clock)
    await clock(stalled_seconds)
    newcomer = Upload(door, PIECE)
    assert await newcomer.finish() == 7
    assert sorted([await upload.finish() for upload in stalled]) == [7, 7, 7, 7, 408]
    assert door._held == 0


@pytest.mark.parametrize(("size", "status"), [(1, 408), (2**16, 7)])
async def test_a_trickle_counts_as_stalled_but_a_slow_upload_does_not(clock, size, status):
    door = small_intake()
    slow = Upload(door, PIECE, PIECE, PIECE)
    others = [Upload(door, PIECE) for _ in range(13)]
    await clock(0)
    await clock(60)
    slow.send(b" " * size)
    await clock(0)
    assert await Upload(door, PIECE, PIECE).finish() == 7
    assert await slow.finish() == status  # the largest of the stalled goes first
    await asyncio.gather(*(upload.finish() for upload in others))


async def test_an_upload_that_is_dropped_as_its_end_comes_is_not_read_without_its_start(clock):
    door, stalled = await crowd(clock)
    await clock(60)
    newcomer = Upload(door, PIECE)
    for upload in stalled:
        upload.send(b"7", more=False)
    assert await newcomer.finish() == 7
    assert sorted([await upload.finish() for upload in stalled]) == [7, 7, 7, 7, 408]


async def test_whole_bodies_that_wait_their_turn_give_429_but_not_to_a_small_request(clock):
    door = small_intake()
    busy = asyncio.Event()
    waiting = [Upload(door, turn=busy) for _ in range(5)]
    for upload in waiting:
        upload.send(PIECE * 3 + PIECE[: MOST // 8] + b"7", more=False)
    try:
        assert await Upload(door, PIECE).finish() == 429
        assert await Upload(door).finish() == 7
    finally:
        busy.set()
    assert [await upload.task for upload in waiting] == [7] * 5


async def test_one_tenants_bodies_leave_room_for_another_tenants():
    door, turn = small_intake(), asyncio.Event()
    door._max_held = MOST
    held = [Upload(door, turn=turn) for _ in range(2)]
    for upload in held:
        upload.send(PIECE * 3 + b"7", more=False)
    assert await Upload(door, PIECE, tenant="another").finish() == 7
    turn.set()
    assert await asyncio.gather(*(upload.task for upload in held)) == [7, 7]
