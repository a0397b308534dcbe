import pytest

from engine.errors import StartupError
from engine.settings import EngineSettings
from kvrelay.options import environment, load


@pytest.mark.parametrize(
    ("text", "method"),
    [
        ('{"model": "org/small", "num_speculative_tokens": 3}', "draft_model"),
        ('{"method": "deepseek_mtp"}', "mtp"),
        ('{"model": "ngram", "prompt_lookup_max": 4}', "ngram"),
    ],
)
def test_the_config_reaches_a_node_through_the_environment(monkeypatch, text, method):
    settings = load(EngineSettings, {"speculative_config": text})
    for name, value in environment(settings).items():
        monkeypatch.setenv(name, value)
    assert EngineSettings() == settings and settings.speculative_config.method == method
    assert (settings.rank_drafter is None) == (method == "ngram")
    assert EngineSettings(speculation=False).rank_drafter is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{method: mtp}", "not valid JSON"),
        ("[]", "a JSON object"),
        ('{"method": "eagle"}', "method 'eagle'.*'draft_model' or 'mtp'"),
        ('{"method": "draft_model"}', 'needs a "model"'),
        ('{"method": "ngram", "model": "org/small"}', 'takes no "model"'),
        ('{"num_speculative_tokens": 33}', "num_speculative_tokens 33.* 32"),
        ('{"prompt_lookup_min": 3, "prompt_lookup_max": 2}', "above prompt_lookup_max"),
        ('{"method": "mtp", "model": "ngram"}', "contradicts the method 'mtp'"),
        ('{"method": "mtp", "quantization": "int8"}', "only for a draft model"),
        ('{"revision": "v2"}', '"revision" needs a "model"'),
        ('{"tokens": 3}', "'tokens' is not supported"),
    ],
)
def test_a_wrong_config_names_its_cause(text, cause):
    with pytest.raises(StartupError, match=f"--speculative-config .*{cause}"):
        load(EngineSettings, {"speculative_config": text})
