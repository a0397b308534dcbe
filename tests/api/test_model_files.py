import json
import os
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from api.chat_template import ChatTemplate, TemplateError
from api.model_files import ModelError
from tests.support.chat_families import load, write_family
from tests.support.scripted_api import MODEL, smollm_files


def test_the_real_model_is_read():
    files = smollm_files()
    assert (files.vocab_size, files.max_model_len, files.end_tokens) == (49152, 8192, [2])


def test_templates_render_as_in_transformers(api):
    oracle = AutoTokenizer.from_pretrained(smollm_files().folder)
    messages = [{"role": "user", "content": "Caf\u00e9 <b> & {{ 7 * 7 }}"}]
    api.chat(messages=messages)
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert api.backend.job.prompt == expected

    source = (
        "{{ bos_token }}\n  {% for m in messages %}\n  {% generation %}{{ m | tojson(indent=2) }}"
        "{% endgeneration %}\n{% break %}{% endfor %}{{ tools is none }}{{ strftime_now('%%') }}"
    )
    ours = ChatTemplate(source, {"bos_token": oracle.bos_token}).render(messages)
    assert ours == oracle.apply_chat_template(messages, chat_template=source, tokenize=False)


def test_a_template_cannot_reach_python():
    with pytest.raises(TemplateError, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render([])


def test_end_tokens_and_defaults_come_from_all_files(tmp_path):
    write_family(tmp_path, eos_token_id=7)
    generation = {"eos_token_id": [5, 7], "temperature": 0.6, "top_k": 20, "top_p": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    files = load(tmp_path)
    assert files.end_tokens == [5, 7, 256]
    defaults = files.sampling_defaults
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.6, 20, 1.0)


def test_the_context_is_the_models_unless_a_smaller_one_is_set(tmp_path):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}
    write_family(tmp_path, rope_scaling=yarn)
    assert load(tmp_path).max_model_len == 16384
    assert load(tmp_path, max_model_len=100).max_model_len == 100
    with pytest.raises(ModelError, match=r"16385.*16384"):
        load(tmp_path, max_model_len=16385)


def test_of_two_spellings_of_rope_the_one_that_the_engine_uses_sets_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}
    write_family(tmp_path, rope_scaling=yarn, rope_parameters={"rope_type": "default"})
    assert load(tmp_path).max_model_len == 16384


def test_the_template_can_be_replaced_by_a_text_or_a_file(tmp_path):
    write_family(tmp_path)
    (tmp_path / "mine").write_text("from a file")
    assert load(tmp_path, chat_template="{{ eos_token }}").chat_template.render([]) == "</s>"
    mine = load(tmp_path, chat_template=str(tmp_path / "mine"))
    assert mine.chat_template.render([]) == "from a file"
    with pytest.raises(ModelError, match="neither a file nor"):
        load(tmp_path, chat_template="missing.jinja")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", '{"architectures": ["GPT2"], "vocab_size": 9}', "GPT2.*not supported"),
        ("config.json", '{"text_config": "text"}', "text_config is not an object"),
        ("tokenizer.json", "{}", "not a valid tokenizer"),
        ("chat_template.jinja", "{% if %}", "not valid Jinja"),
        ("generation_config.json", '{"top_p": "high"}', "top_p"),
    ],
)
def test_a_broken_folder_is_explained(tmp_path, name, content, message):
    path = write_family(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


def test_offline_it_uses_the_cache_and_never_imports_torch():
    smollm_files()
    program = f"""
import sys, api.app, api.server
from api.model_files import ModelError, ModelFiles, ServiceSettings
print(ModelFiles.load(ServiceSettings(model={MODEL!r})).vocab_size, "torch" in sys.modules)
try:
    ModelFiles.load(ServiceSettings(model="nobody/nothing"))
except ModelError as error:
    print(error)
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.startswith("49152 False\nnobody/nothing") and "HF_HUB_OFFLINE" in printed
