from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import SecretStr

from engine.errors import StartupError
from kvrelay import secret


def test_services_that_start_together_agree_on_one_private_secret(tmp_path):
    file = tmp_path / "new" / "secret"
    with ThreadPoolExecutor(8) as pool:
        found = set(pool.map(lambda _: secret.resolve(None, file, create=True), range(32)))
    assert found == {SecretStr(file.read_text().strip())}
    assert file.stat().st_mode & 0o777 == 0o600
    assert list(file.parent.iterdir()) == [file]
    assert secret.resolve(None, tmp_path / "other", create=True) not in found


def test_a_given_secret_needs_no_file(tmp_path):
    assert secret.resolve(SecretStr("s"), tmp_path / "secret", create=True) == SecretStr("s")
    assert not (tmp_path / "secret").exists()


def test_a_file_of_two_secrets_is_read_as_an_editor_saves_it(tmp_path, caplog):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbfold\r\n\r\n" + b"n" * 32 + b" \r\n")
    both = secret.resolve(None, tmp_path / "secret", create=False)
    assert both == SecretStr("old " + "n" * 32)
    secret.warn_if_weak(SecretStr("n" * 32))
    assert not caplog.text
    secret.warn_if_weak(both)
    assert "can be guessed" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "is empty"),
        ("é", "printable"),
        ("my secret", "2 words"),
        ("# a note\nb", "4 words"),
        (None, "No such file"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "secret").write_text(content)
    with pytest.raises(StartupError, match=message):
        secret.resolve(None, tmp_path / "secret", create=False)
