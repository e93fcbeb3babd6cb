"""Which replica a request goes to."""

from continuo.managers.cluster.balancer import PrefixAwareBalancer

PREFIX = [bytes([i]) for i in range(20)]


def holding(**hashes):
    balancer = PrefixAwareBalancer(max_num_seqs=32, max_sessions=8)
    for name, cached in hashes.items():
        balancer.record(name, cached, capacity=100)
    return balancer


def test_the_longest_prefix_wins_until_its_worker_is_overloaded():
    balancer = holding(a=PREFIX[:2], b=PREFIX, c=[])
    choices = [balancer.choose("worker", {"a": 0, "b": load, "c": 0}, PREFIX) for load in (0, 8, 9)]
    assert choices == ["b", "b", "a"]
    assert balancer.choose("worker", {"a": 31, "b": 32}, PREFIX) == "a"  # b would queue it
    assert balancer.choose("worker", {"a": 2, "c": 0}, PREFIX) == "c"  # a short hit is worth little


def test_new_prefixes_are_dealt_out_and_old_ones_are_evicted_from_their_ends():
    balancer = holding()
    dealt = []
    for index in range(4):
        hashes = [bytes([index]) + digest for digest in PREFIX]
        dealt.append(balancer.choose("worker", {"a": 0, "b": 0}, hashes))
        balancer.record(dealt[-1], hashes, capacity=30)
    assert dealt == ["a", "b", "a", "b"]
    assert balancer.match("a", [b"\0" + digest for digest in PREFIX]) == 10


def test_a_session_stays_until_its_worker_goes():
    balancer = holding()
    loads = [{"a": 1, "b": 0}, {"a": 0, "b": 99}, {"a": 0}, {"a": 9, "b": 0}]
    assert [balancer.choose("worker", turn, [], "s") for turn in loads] == ["b", "b", "a", "a"]
