"""The file of tenants, and how a running proxy follows it."""

import pytest

from api.settings import ServiceSettings
from api.tenants.directory import Tenants
from api.tenants.file import TenantsError
from api.tenants.tenant import Tenant

ONE = "tenants:\n  a:\n    keys: [hunter1]\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tenants.yaml"


def read(file, content, **settings):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Tenants(ServiceSettings(model="m", tenants=file, **settings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_field_is_read_as_it_was_written(file, encoding):
    text = """
tenants:
  Sök: &usual
    keys: [sk-one, 0123, no]
    Share: 2.5
    requests-per-minute: 1_000
    tokens_per_minute: 200k
    models: my-model

  other:
    <<: *usual
    keys: sk-two
    cache: Sök
"""
    tenants = read(file, text.replace("\n", "\r\n").encode(encoding))
    fields = (2.5, 1000, 200_000, frozenset({"my-model"}))
    for key in (b"sk-one", b"0123", b"no"):
        assert tenants.find(key).tenant == Tenant("Sök", *fields)
    assert tenants.find(b"sk-two").tenant == Tenant("other", *fields, cache="Sök")
    assert not any(map(tenants.find, (b"83", b"123", b"False", b"")))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# nothing\n", "line 1: it is empty"),
        ("tenants:\n", "line 1: expected a tenant's name"),
        ("a:\n  keys: [hunter1]\n", "line 1: no such field. Expected tenants"),
        (ONE + "  b:\n", "line 4: expected a tenant's `keys"),
        (ONE + "  b: {share: 2}\n", "line 4: expected a tenant's `keys"),
        (ONE + "  a: {keys: [hunter2]}\n", "line 4: this name is also on line 2"),
        (ONE + "    keys: [hunter2]\n", "line 4: this name is also on line 3"),
        (ONE + "  b: {keys: [hunter1]}\n", "line 4: this key is also another tenant's, on line 3"),
        (ONE + "  b: {keys: [hunter8]}\n", "line 4: this key is also an --api-key"),
        (ONE + "  b: {keys: [hunter9]}\n", "line 4: this key is also the cluster secret"),
        (ONE + "  b: {keys: [hunter2 hunter3]}\n", "line 4: a key must be ASCII"),
        (ONE + "  b:\n    keys: hunter2,hunter3\n", "line 5: write several keys in brackets"),
        (ONE + "  b:\n    keys:\n    - hunter2,\n", "line 6: write several keys in brackets"),
        (ONE + "  b:\n    keys: ${hunter2}\n", "line 5: variables are not expanded"),
        (ONE + "    models: all\n", "line 4: expected a model's served name"),
        (ONE + "    models: ['*']\n", "line 4: expected a model's served name"),
        (ONE + '    cache: "\\U99999999"\n', "line 4: not YAML: an escape"),
        (ONE + '    cache: "\\U00119999"\n', "line 4: not YAML: an escape"),
        ((ONE + "# café\n").encode("cp1252"), "line 4: invalid continuation byte. Save it as"),
        (ONE + "  b: {keys: ['']}\n", "line 4: an item of keys has no value"),
        (ONE + "  b: {keys: [null]}\n", "line 4: an item of keys has no value"),
        (ONE + "  b: {keys: [*hunter2]}\n", "line 4: not YAML"),
        (ONE + "  b: {keys: [!hunter2 x]}\n", "line 4: YAML reads `!` as a tag"),
        (ONE + "  b: {keys: [&hunter2 x, &hunter2 y]}\n", "line 4: not YAML"),
        (ONE + "  (default): {keys: [hunter2]}\n", "line 4: (default) is the name of"),
        (ONE + '  "b\\n": {keys: []}\n  "b\\nc": {keys: []}\n', "line 5: a tenant's name must be"),
        (ONE + "    hunter2: 1\n", "line 4: no such field"),
        (ONE + "    shares: 1\n", "line 4: no such field. Did you mean share?"),
        (ONE + "    share: 0\n", "line 4: share must be a number"),
        (ONE + "    share: nan\n", "line 4: share must be a number"),
        (ONE + "    tokens_per_minute: 200,000\n", "line 4: tokens_per_minute must be a whole"),
        (ONE + "    requests_per_minute: 0\n", "line 4: requests_per_minute must be a whole"),
        (ONE + "    models:\n", "line 4: models has no value"),
        (ONE + "\tshare: 1\n", "line 4: not YAML"),
        ("tenants: &t\n  <<: *t\n", "nested too deeply"),
        pytest.param("#" * 2**20 + "\n", "over 1 MiB", id="too large"),
    ],
)
def test_a_fault_is_named_with_its_line_and_no_key_is(file, text, expected):
    with pytest.raises(TenantsError) as refused:
        read(file, text, api_key="hunter8", cluster_secret="hunter9")
    assert expected in str(refused.value) and "hunter" not in str(refused.value)


def test_no_tenants_let_nobody_in(file):
    assert not read(file, "tenants: {}").is_open


def test_a_half_written_file_is_not_taken(file):
    tenants = read(file, ONE)
    for text in ("tenants:\n  b:\n    keys: h", "tenants:\n  b:\n    keys: hunter2\n"):
        file.write_text(text)
        tenants.poll()
        assert tenants.find(b"hunter1") and not tenants.find(b"h")
    tenants.poll()
    assert tenants.find(b"hunter2") and not tenants.find(b"hunter1")


def test_a_broken_or_missing_file_keeps_the_old_tenants_and_is_logged_once(file, caplog):
    tenants = read(file, ONE)
    for change in (lambda: file.write_text(ONE + "    share: x\n"), file.unlink):
        change()
        for _ in range(4):
            tenants.poll()
        assert tenants.find(b"hunter1") and tenants.usage.file_is_broken
    broken, missing = (r.getMessage() for r in caplog.records if r.levelname == "ERROR")
    assert "line 4" in broken and "No such file" in missing
    file.write_text(ONE)
    for _ in range(2):
        tenants.poll()
    assert not tenants.usage.file_is_broken


def test_a_swapped_link_rotates_a_key_and_the_tenant_keeps_its_responses(file, tmp_path):
    for folder, text in (("old", ONE), ("new", ONE.replace("hunter1", "hunter2"))):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file.name).write_text(text)
        (tmp_path / f"to-{folder}").symlink_to(folder)
    file.symlink_to(f"to-old/{file.name}")
    tenants = Tenants(ServiceSettings(model="m", tenants=file))
    before = tenants.find(b"hunter1")
    (tmp_path / "to-new").replace(tmp_path / "to-old")
    for _ in range(2):
        tenants.poll()
    assert (tenants.find(b"hunter1"), tenants.find(b"hunter2")) == (None, before)
