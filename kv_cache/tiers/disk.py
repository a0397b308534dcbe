"""The disk tier: a file for each entry, whose modification time is its stamp.

The files are the only index, so there is none to lose or to disagree with them. Readers take no
lock. Writers take turns on a ledger, which holds the bytes in use: it is raised before files are
written and lowered after they are removed, so a killed writer can only leave it too high, and
the next scan corrects that.
"""

import errno
import fcntl
import heapq
import logging
import os
import re
import secrets
import struct
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kv_cache.checksum import Bytes
from kv_cache.tiers.disk_access import SHARING_ADVICE, Access, make_private_folders
from kv_cache.tiers.entry import FORMAT_VERSION, NAME_PATTERN, depth_of
from kv_cache.tiers.settings import TierError, TierSettings
from kv_cache.tiers.tier import SharedTier, Usage

logger = logging.getLogger(__name__)

_FILE = re.compile(rf"({NAME_PATTERN})\.kv")
_LEDGER = struct.Struct("<qq")  # the bytes in use, and their CRC-32
_IDENTITY_BYTES = 8  # they follow in the ledger
# Trouble with one file. Any other error is trouble with the disk.
_BAD_FILE = (errno.EACCES, errno.EIO, errno.EISDIR, errno.ESPIPE, errno.EBADMSG)

Rank = tuple[int, int, str]  # stamp, -depth, name


def _check(used: int) -> int:
    return zlib.crc32(used.to_bytes(8, "little", signed=True))


class DiskTier(SharedTier):
    size: int

    def __init__(self, settings: TierSettings, entry_bytes: int) -> None:
        assert settings.disk_cache is not None
        root = settings.disk_cache.expanduser().absolute()
        folder = root / f"kvrelay-v{FORMAT_VERSION}"
        for path in (folder, *folder.parents):
            if os.path.exists(path) and not os.path.isdir(path):
                raise TierError(f"--disk-cache: {path} is not a folder")
        self.location = str(root)
        self.size = settings.disk_size
        # A path can name different folders on different hosts, so the ledger names the folder.
        self.identity = secrets.token_hex(_IDENTITY_BYTES)
        self._root = root
        self._folder = str(folder)
        self._access = Access()
        # Only the ledger's holder writes this file, so a killed writer leaves at most one behind.
        self._partial = f"{folder}/partial"
        self._entry_bytes = entry_bytes
        self._patience = settings.cache_timeout * 3
        # A scan remembers the quarter of the entries that go first, up to the rank `_horizon`.
        # So an eviction costs four stat calls on average, however many entries there are.
        self._victims: list[Rank] = []
        self._horizon: Rank | None = None
        self._scanned = False

    def contains(self, names: Sequence[str]) -> list[bool]:
        return [os.access(self._path(name), os.R_OK) for name in names]

    @contextmanager
    def read(self, names: Sequence[str], scratch: Bytes) -> Iterator[list[Bytes | None]]:
        yield [self._read(name, row) for name, row in zip(names, scratch, strict=False)]

    def touch(self, names: Sequence[str], stamp: int) -> list[bool]:
        return [self._touch(name, stamp) for name in names]

    def write(self, entries: Mapping[str, Bytes], stamp: int) -> int:
        with self._ledger() as ledger:
            admitted: dict[str, Bytes] = {}
            for name, data in entries.items():
                # Another node may have written it since it was found missing.
                rank = (stamp, -depth_of(name), name)
                if not self._touch(name, stamp) and self._make_room(len(data), rank, admitted):
                    admitted[name] = data
                    self.bytes_used += len(data)
            self._record(ledger)
            unwritten = sum(map(len, admitted.values()))
            try:
                for name, data in admitted.items():
                    self._write_partial(data.data, stamp)
                    os.rename(self._partial, self._path(name))
                    unwritten -= len(data)
                    self._offer((stamp, -depth_of(name), name))
            finally:
                self.bytes_used -= unwritten
            return len(admitted)

    def drop(self, names: Sequence[str]) -> None:
        with self._ledger():
            for name in names:
                with suppress(FileNotFoundError):
                    size = os.stat(self._path(name)).st_size
                    os.unlink(self._path(name))
                    # Damage may have changed its length. Err on the side of too high.
                    self.bytes_used = max(0, self.bytes_used - min(size, self._entry_bytes))

    def check(self, writing: bool) -> None:
        if not writing:
            with suppress(FileNotFoundError), os.scandir(self._folder) as files:
                next(files, None)
            return
        with self._ledger():
            self._make_room(0, None, {})  # the size may be less than at the last start
            self._write_partial(memoryview(bytes(self._entry_bytes)), 0)
            os.unlink(self._partial)

    def usage(self) -> Usage:
        sizes = [stat.st_size for _, stat in self._files()]
        return Usage(len(sizes), sum(sizes))

    def clear(self) -> Usage:
        if not os.path.isdir(self._folder):
            return Usage(0, 0)
        with self._ledger():
            usage = self.usage()
            for path in (self._partial, *(self._path(rank[2]) for rank, _ in self._files())):
                with suppress(FileNotFoundError):
                    os.unlink(path)
            self.bytes_used = 0
            return usage

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}.kv"

    def _read(self, name: str, row: Bytes) -> Bytes | None:
        try:
            file = os.open(self._path(name), os.O_RDONLY | os.O_NONBLOCK)
            try:
                return row[: os.preadv(file, [row.data], 0)]
            finally:
                os.close(file)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if error.errno == errno.ESTALE:  # evicted by another host
                return None
            if error.errno in _BAD_FILE:
                return row[:0]
            raise

    def _touch(self, name: str, stamp: int) -> bool:
        path, time_ns = self._path(name), stamp * 1000
        try:
            if os.stat(path).st_mtime_ns < time_ns:
                with suppress(PermissionError):  # another user's file keeps its stamp
                    os.utime(path, ns=(time_ns, time_ns))
        except FileNotFoundError:
            return False
        return True

    def _write_partial(self, data: memoryview, stamp: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            file = os.open(self._partial, flags, 0o600)
        except FileExistsError:
            os.unlink(self._partial)
            file = os.open(self._partial, flags, 0o600)
        try:
            self._access.apply(file)
            if self._access.exposes(os.fstat(file)):
                raise PermissionError("its file system cannot keep other users from reading a file")
            # No fsync: what a power cut tears fails its checksum, and is computed again.
            while data:
                data = data[os.write(file, data) :]
            os.utime(file, ns=(stamp * 1000, stamp * 1000))
        except OSError:
            os.unlink(self._partial)
            raise
        finally:
            os.close(file)

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        """Lock the ledger. `bytes_used` is read from it on entry, and written back on exit."""
        ledger = self._open_ledger()
        try:
            self._access.apply(ledger)
            self._lock(ledger)
            used, check = _LEDGER.unpack(os.pread(ledger, 16, 0).ljust(16, b"\0"))
            self.bytes_used = used
            if len(identity := os.pread(ledger, _IDENTITY_BYTES, 16)) == _IDENTITY_BYTES:
                self.identity = identity.hex()
            if check != _check(used) or not self._scanned:
                self._scan()
            try:
                yield ledger
            finally:
                self._record(ledger)
        finally:
            os.close(ledger)

    def _open_ledger(self) -> int:
        """Make the folder and set its mode every time, since it may be replaced at any time."""
        try:
            make_private_folders(Path(self._folder))
            if (access := Access.of(self._root)) != self._access:
                self._access, self._scanned = access, False  # a scan brings the files in line
            access.apply_to(self._folder)
            return os.open(f"{self._folder}/ledger", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except PermissionError as error:
            raise PermissionError(f"{error.strerror}. {SHARING_ADVICE}") from None

    def _lock(self, ledger: int) -> None:
        deadline = time.monotonic() + self._patience
        while True:
            with suppress(BlockingIOError):
                return fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > deadline:
                raise TimeoutError("another process keeps the folder's ledger locked")
            time.sleep(0.002)

    def _record(self, ledger: int) -> None:
        used = _LEDGER.pack(self.bytes_used, _check(self.bytes_used))
        os.pwrite(ledger, used + bytes.fromhex(self.identity), 0)

    def _make_room(self, size: int, newcomer: Rank | None, admitted: Mapping[str, Bytes]) -> bool:
        while self.bytes_used + size > self.size:
            if not self._victims:
                self._scan()
                self.bytes_used += sum(map(len, admitted.values()))
                if not self._victims:
                    return self.bytes_used + size <= self.size
                continue
            victim = stamp, height, name = heapq.heappop(self._victims)
            with suppress(FileNotFoundError):  # whoever removed it has lowered the ledger
                stat = os.stat(self._path(name))
                if stat.st_mtime_ns // 1000 != stamp:
                    self._offer((stat.st_mtime_ns // 1000, height, name))
                elif newcomer is not None and victim[:2] >= newcomer[:2]:
                    self._offer(victim)
                    return False
                else:
                    os.unlink(self._path(name))
                    self.bytes_used -= stat.st_size
                    self.evictions += 1
                    self.news.note([name], held=False)
        return True

    def _offer(self, rank: Rank) -> None:
        if self._horizon is not None and rank[:2] <= self._horizon[:2]:
            heapq.heappush(self._victims, rank)

    def _scan(self) -> None:
        used = exposed = 0

        def ranks() -> Iterator[Rank]:
            nonlocal used, exposed
            for rank, stat in self._files():
                used += stat.st_size
                if not self._scanned:
                    self.news.note([rank[2]], held=True)
                if not self._access.fits(stat):
                    self._access.apply_to(path := self._path(rank[2]))
                    with suppress(FileNotFoundError):
                        exposed += self._access.exposes(os.stat(path))
                yield rank

        self._victims = heapq.nsmallest(max(16, self.size // self._entry_bytes // 4), ranks())
        self._horizon = self._victims[-1] if self._victims else None
        self.bytes_used = used
        if exposed and not self._scanned and self._access.exposes(os.stat(self._folder)):
            logger.warning(
                "Other users can read %d entries in %s, and this user cannot change that. "
                "Start a node as their owner, or run `kvrelay cache clear`.",
                exposed,
                self._folder,
            )
        self._scanned = True

    def _files(self) -> Iterator[tuple[Rank, os.stat_result]]:
        with suppress(FileNotFoundError), os.scandir(self._folder) as files:
            for file in files:
                if (match := _FILE.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                    try:
                        stat = file.stat()
                    except FileNotFoundError:
                        continue
                    yield (stat.st_mtime_ns // 1000, -depth_of(match[1]), match[1]), stat
