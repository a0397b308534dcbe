"""Several models and new weights, on real processes."""

from benchmarks.report.results import Report
from benchmarks.suites import rollout
from tests.support.checkpoints import tiny_model
from tests.support.cluster import serve
from tests.support.selection import skip_if_quick


async def test_no_request_fails_in_a_rollout_a_rollback_or_a_restart_of_everything():
    skip_if_quick()
    report, models = Report(benchmark="test"), (tiny_model(), tiny_model(seed=1, vocab_size=640))
    small = {"proxies": 1, "prefill": False, "concurrency": 1, "requests": 4, "prompts": 8}
    await rollout.run(report, *map(str, models), output_len=8, **small)
    assert [result for *_, result in report.targets] == ["met"] * 3
    by_phase = {phase: counts[:2] for phase, *counts in report.tables[0].rows}
    assert by_phase["100%"][1] >= 4 and by_phase["rolled back to 0%"][0] >= 4
    assert by_phase["--rollout auto: all are replaced by the new version"][1] >= 4


def test_serve_runs_two_models_each_on_nodes_of_its_own():
    a, b = tiny_model(), tiny_model(seed=1, vocab_size=640)
    with serve(a, other_models=b, served_model_name="a,b", prefill=0) as cluster:
        assert {m.id: m.root for m in cluster.client.models.list()} == {"a": str(a), "b": str(b)}
        for name, node in (("a", "decode-0"), ("b", "decode-1")):
            answer = cluster.client.completions.create(model=name, prompt="Hi", max_tokens=2)
            account = answer.model_extra["kvrelay"]
            assert (account["decode_node"], account["version"]) == (
                node,
                cluster.node(node)["version"],
            )
        assert "kvrelay serves a, b at" in cluster.log
