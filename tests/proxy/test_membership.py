import weakref

from benchmarks.stand_in import node_info
from protocol import wire
from proxy.fleet.registry import MAX_DEPARTED
from tests.support.dispatch import Rig

OTHER = {"block_size": 32, "kv_dtype": "bfloat16"}


def test_the_layout_to_match_is_that_of_the_live_nodes():
    rig = Rig()
    old, objection = rig.join("d0"), rig.dispatcher.fleet.objection
    assert objection(node_info("d1", layout=OTHER)) == "block_size is 32 on d1 but 16 on d0"
    assert objection(node_info("d0", layout=OTHER)) is None
    old.die()
    assert objection(node_info("d1", layout=OTHER)) is None


def test_a_node_that_wakes_in_a_changed_fleet_is_refused():
    rig = Rig()
    old = rig.join("d0")
    old.frozen = True
    rig.wait(4)
    rig.join("d1", layout=OTHER)
    old.report()
    assert "block_size" in old.got(wire.Refused)[0].reason
    assert (old.closed, old.member.state) == (True, "down")


def test_store_needs_a_tier_that_the_nodes_share():
    rig = Rig(transfer="store")
    objection = rig.dispatcher.fleet.objection
    assert "--disk-cache or --remote-cache" in objection(node_info("d0", tiers=["host"]))
    rig.join("p0", tiers=["disk"])
    assert "in common" in objection(node_info("d0", tiers=["remote"]))
    assert objection(node_info("d0", tiers=["host", "disk"])) is None


def test_joining_again_replaces_the_old_link():
    rig = Rig()
    old, tracked = rig.join("d0"), rig.ask()
    new = rig.join("d0")
    old.die()
    assert (old.closed, rig.node_of(tracked)) == (True, new)
    assert rig.dispatcher.fleet.ready == [new.member]


def test_only_so_many_dead_nodes_are_remembered():
    rig = Rig()
    rig.join("d").die()
    rig.join("d")
    for number in range(3 * MAX_DEPARTED):
        rig.join(f"d{number}").die()
    members = rig.dispatcher.fleet.members
    assert (len(members), members["d"].state) == (MAX_DEPARTED + 1, "ready")


def test_a_dead_node_is_listed_without_its_connection():
    rig = Rig()
    rig.join("d0").die()
    connection = weakref.ref(rig.nodes.pop("d0"))
    assert rig.dispatcher.fleet.members["d0"].state == "down" and connection() is None


def test_two_processes_with_one_id_do_not_keep_replacing_each_other():
    rig = Rig()
    old, new = rig.join("d0"), rig.join("d0")
    objection = rig.dispatcher.fleet.objection
    assert "--node-id" in objection(old.member.info)
    assert objection(new.member.info) is None
    new.die()
    assert objection(old.member.info) is None
