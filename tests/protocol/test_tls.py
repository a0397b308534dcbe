"""The cluster's TLS, with both ends in memory."""

import hashlib
import ssl
from contextlib import suppress

import pytest
from pydantic import SecretStr

from protocol.tls import ClusterTls, cluster_tls, explain


def holding(secrets: str | None) -> ClusterTls:
    return cluster_tls(SecretStr(secrets) if secrets else None)


def shake_hands(client: ssl.SSLContext, name: str, server: ssl.SSLContext) -> ssl.SSLObject:
    """Returns the client's end, once the server has read from it."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    dialler = client.wrap_bio(down, up, server_hostname=name)
    listener = server.wrap_bio(up, down, server_side=True)
    for end in (dialler, listener) * 2:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    dialler.write(b"hello")
    assert listener.read() == b"hello"
    return dialler


def dial(ours: str | None, theirs: str | None) -> ssl.SSLObject:
    return shake_hands(holding(ours).client, holding(ours).server_name, holding(theirs).server)


def credulous() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@pytest.mark.parametrize(
    "pair", [("old", "old new"), ("old new", "new\nold"), ("new\nold", "new"), (None, None)]
)
def test_neighbouring_steps_of_a_rotation_reach_each_other(pair):
    assert dial(*pair).version() == dial(*reversed(pair)).version() == "TLSv1.3"


@pytest.mark.parametrize(
    "pair", [("old", "new"), ("new\nold", "old"), (None, "old"), ("old", None)]
)
def test_a_dialler_learns_that_its_secret_is_not_accepted(pair):
    with pytest.raises(ssl.SSLError) as caught:
        dial(*pair)
    assert "does not hold this cluster secret" in explain(caught.value)


def test_knowing_the_server_name_is_not_enough():
    ours, other = holding("old"), ClusterTls(["new"]).client
    with pytest.raises(ssl.SSLError, match="PEER_DID_NOT_RETURN_A_CERTIFICATE"):
        shake_hands(credulous(), ours.server_name, ours.server)
    other.check_hostname, other.verify_mode = False, ssl.CERT_NONE
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(other, ours.server_name, ours.server)


def test_a_secret_gives_the_same_certificate_on_every_machine_and_at_any_time():
    dialler = dial("old", "old")
    assert hashlib.sha256(dialler.getpeercert(True)).hexdigest()[:16] == "e268700f1e37cd56"
    fields = dialler.getpeercert()
    assert "1950" in fields["notBefore"] and "9999" in fields["notAfter"]
