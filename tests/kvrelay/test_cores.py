from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.cores import Share, share_out


def test_two_nodes_on_two_cores_get_one_each_whatever_their_ranks():
    assert share_out([4, 6], 2, [1, 2]) == [Share(1, frozenset({4})), Share(1, frozenset({6}))]


def test_too_few_cores_are_shared():
    assert share_out([0, 1], 2, [1, 1, 1]) == [Share(1)] * 3


def test_shares_follow_the_ranks_and_a_large_machine_keeps_a_core_for_the_proxy():
    assert [share.threads for share in share_out(range(16), 16, [1, 4])] == [3, 12]


def test_a_quota_limits_the_threads():
    assert [share.threads for share in share_out(range(65), 4, [1, 1])] == [2, 2]


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 100), st.lists(st.sampled_from([1, 2, 4, 8]), min_size=1, max_size=8))
def test_no_core_is_given_twice_and_no_node_goes_without(extra, ranks):
    count = len(ranks) + extra
    shares = share_out(range(count), count, ranks)
    cores = [core for share in shares for core in share.cores]
    assert count - 1 <= len(cores) == len(set(cores))
    assert all(share.threads == len(share.cores) >= 1 for share in shares)
