"""What a node refuses before it can do harm."""

from itertools import pairwise

import msgspec
import pytest
from pydantic import SecretStr

from engine.errors import StartupError
from engine.running_job import check_job
from node.membership import proxy_urls
from protocol import vouchers
from protocol.errors import ApiError
from protocol.jobs import Choice, Job, Sampling
from protocol.wire import FromPeer

SECRET = SecretStr("secret")
LEASE = FromPeer(id="p", url="http://prefill.example:8100", transfer="pull", lease="abc")
JOB = Job(id="j", prompt=[1, 2], sampling=Sampling(seed=0, max_tokens=8), choices=[Choice(0)])


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": []},
        {"prompt": [100]},
        {"prompt": [-1]},
        {"prompt": [1, 2, 3]},
        {"choices": []},
        {"choices": [Choice(0), Choice(0)]},
        {"choices": [Choice(0, [100])]},
        {"choices": [Choice(0, [1] * 8)]},
        {"sampling": Sampling(seed=0, max_tokens=1, logit_bias={100: 1.0})},
    ],
)
def test_a_job_that_would_index_out_of_range_is_a_400(change):
    check_job(JOB, vocab_size=100, max_model_len=10)
    with pytest.raises(ApiError) as caught:
        check_job(msgspec.structs.replace(JOB, **change), vocab_size=100, max_model_len=10)
    assert caught.value.failure.status == 400


def test_a_voucher_names_its_lease_only_within_its_cluster():
    voucher = vouchers.issue(LEASE, 1, SECRET)
    assert vouchers.redeem(voucher, SECRET) == LEASE
    altered = voucher | {"kvrelay_url": "http://elsewhere.example:1"}
    for params, secret in ((voucher, SecretStr("other")), (altered, SECRET)):
        with pytest.raises(ApiError, match="not issued by a node of this cluster"):
            vouchers.redeem(params, secret)


def test_a_voucher_holds_while_the_secret_is_replaced():
    steps = [SecretStr(each) for each in ("secret", "secret other", "other secret", "other")]
    for pair in pairwise(steps):
        for issuer, redeemer in (pair, reversed(pair)):
            assert vouchers.redeem(vouchers.issue(LEASE, 1, issuer), redeemer) == LEASE


def test_without_a_secret_a_voucher_can_name_only_this_machine():
    local = msgspec.structs.replace(LEASE, url="http://127.0.0.1:8100")
    assert vouchers.redeem(vouchers.issue(local, 1, None), None) == local
    with pytest.raises(ApiError):
        vouchers.redeem(vouchers.issue(LEASE, 1, None), None)


@pytest.mark.parametrize("option", ["proxy:8000", "http://", "http://a:port", "ftp://a"])
def test_a_proxy_that_is_no_url_is_named(option):
    assert proxy_urls("http://a:1/, https://b") == ["http://a:1", "https://b"]
    with pytest.raises(StartupError, match="--proxy takes URLs"):
        proxy_urls(option)
