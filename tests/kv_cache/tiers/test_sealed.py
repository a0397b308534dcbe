"""With --cache-key-file, a store can neither read nor forge entries."""

import hmac
import stat

import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kv_cache.tiers.admin import cache_clear, cache_stats
from kv_cache.tiers.settings import TierError, TierSettings
from protocol.cache_key import SEAL_BYTES, CacheKey
from tests.support.tier_rig import BLOCK, ENTRY, Watched, name_of, prompt

SECRET = b"0123456789abcdefghijklmnopqrstuv"
DERIVED = HKDF(SHA256(), 64, None, b"kvrelay sealed entries 2").derive(SECRET)


def on(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


@pytest.fixture
def key(tmp_path):
    (file := tmp_path / "key").write_bytes(SECRET + b"\n")
    return {"cache_key_file": file}


def stored_name(ref):
    hidden = Cipher(algorithms.AES(DERIVED[:32]), modes.ECB()).encryptor().update(ref.key)
    return hidden.hex() + name_of(ref)[32:]


@on("disk", "valkey", "s3-process")
def test_the_store_holds_the_documented_format_and_neither_kv_nor_keys(rig, store, key):
    refs = prompt("a", 3)
    (plain := rig(**store.options())).store(refs[:1])
    (node := rig(**store.options() | key)).store(refs)
    assert node.look_up(refs) == [True] * 3 and node.load(refs) == (3, None)
    assert store.get(name_of(refs[1])) is None
    sealed, unsealed = store.get(stored_name(refs[0])), store.get(name_of(refs[0]))
    for secret in (refs[0].key, node.content(refs[0])[0, :16].tobytes()):
        assert secret in unsealed and secret not in sealed
    cipher = AESGCM(hmac.digest(DERIVED[32:], name_of(refs[0]).encode(), "sha256"))
    assert sealed[:8] == b"KVRE\x02\x00\xfd\xff"
    assert cipher.decrypt(sealed[8:20], sealed[20:], sealed[:8]) == unsealed
    assert plain.look_up(refs) == [True, False, False] and plain.load(refs[:1]) == (1, None)


@on("disk", "valkey")
@pytest.mark.parametrize("forgery", ["unsealed", "moved", "flipped", "cut", "stub", "longer"])
def test_a_forged_entry_is_a_miss_and_is_replaced(rig, store, key, forgery):
    refs = prompt("a", 3)
    rig(**store.options()).store(refs)
    (node := rig(**store.options() | key)).store(refs)
    good = store.get(name := stored_name(refs[1]))
    forged = {
        "unsealed": store.get(name_of(refs[1])),  # with a right checksum
        "moved": store.get(stored_name(refs[0])),
        "flipped": good[:500] + bytes([good[500] ^ 1]) + good[501:],
        "cut": good[:-1],
        "stub": good[:12],
        "longer": good + bytes(100),
    }
    store.put(name, forged[forgery])
    assert node.load(refs) == (1, "corrupt")
    node.store(refs)
    assert node.load(refs) == (3, None)


@on("disk")
def test_a_later_format_is_left_alone(rig, store, key):
    (node := rig(**store.options() | key)).store(refs := prompt("a", 1))
    store.put(name := stored_name(refs[0]), later := b"KVRE\x03\x00\xfc\xff" + bytes(ENTRY))
    assert node.load(refs) == (0, "missing")
    node.store(refs)
    assert store.get(name) == later


@on("disk", "valkey")
def test_nodes_share_entries_only_if_they_share_the_key(rig, store, key, tmp_path):
    other_key = {"cache_key_file": tmp_path / "new" / "key"}
    first, second, other = (Watched(rig(**store.options() | k)) for k in (key, key, other_key))
    first.rig.store(refs := prompt("a", 2))
    assert second.rig.load(refs) == (2, None) and other.rig.look_up(refs) == [False] * 2
    assert (first.depths(refs), other.depths(refs)) == ([0, 1], [])
    second.depths(refs)
    assert first.store == second.store != other.store
    assert stat.S_IMODE(other_key["cache_key_file"].stat().st_mode) == 0o600


@on("disk", "valkey")
def test_the_size_holds_and_routing_hears_of_evictions(rig, store, key):
    size = 4 * (BLOCK + 2 * SEAL_BYTES)
    node = Watched(rig(**store.options(size) | key))
    node.rig.store(old := prompt("a", 4), stamp=1)
    node.rig.store(prompt("b", 1), stamp=2)
    assert node.depths(old) == [0, 1, 2]
    assert (node.rig.stats().bytes_used, node.rig.stats().evictions) == (size, 2)


@on("disk")
def test_a_restarted_node_knows_its_entries_and_clearing_needs_no_key(rig, store, key, tmp_path):
    rig(**store.options() | key).store(refs := prompt("a", 3))
    assert Watched(rig(**store.options() | key)).depths(refs) == [0, 1, 2]
    settings = TierSettings(disk_cache=store.folder, cache_key_file=tmp_path / "absent")
    assert [each(settings)[0].entries for each in (cache_clear, cache_stats)] == [6, 0]
    assert not settings.cache_key_file.exists()


@pytest.mark.parametrize("saved", [SECRET, SECRET + b"\r\n\r\n", b"\xef\xbb\xbf " + SECRET])
def test_an_editor_does_not_change_the_key(tmp_path, saved):
    (file := tmp_path / "key").write_bytes(saved)
    assert CacheKey.from_file(file).id == CacheKey(SECRET).id


@pytest.mark.parametrize("content", [b"", b"hunter2" + b" " * 40, b"x" * 5000])
def test_a_file_that_is_no_key_is_refused(tmp_path, content):
    (file := tmp_path / "key").write_bytes(content)
    with pytest.raises(TierError, match="must hold 32 to 4096 random characters"):
        TierSettings(cache_key_file=file).cache_key()
    with pytest.raises(TierError, match=r"--cache-key-file .*: Is a directory"):
        TierSettings(cache_key_file=tmp_path).cache_key()
