"""Folders with a tiny tokenizer and a chat template in the manner of each model family."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from api.model.files import ModelFiles
from api.settings import ServiceSettings
from tests.support.call_families import CALL_FAMILIES


def deepseek(name):
    return f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")


BEGIN, END, CALL, END_CALL, SEP = map(
    deepseek, ("calls begin", "calls end", "call begin", "call end", "sep")
)


def _template(call, *, tools="{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}", check=""):
    return (
        tools + "{% for m in messages %}" + check + "[{{ m.role }}]{{ m.content or '' }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


_NAME, _OBJECT = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_TEXT = "{{ '' + c.function.arguments }}"
_CALL = '{"name": "' + _NAME + '", "arguments": ' + _OBJECT + "}"
# For each: the template, its special tokens, and its other added tokens.
FAMILIES = {
    "qwen3": (
        _template(f"<tool_call>{_CALL}</tool_call>")
        + "{% if enable_thinking is false %}<think></think>{% endif %}",
        [],
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "llama3": (
        _template(
            "{# ipython #}" + _CALL.replace('"arguments"', '"parameters"'),
            check="{% if (m.tool_calls or [])[1:] %}{{ raise_exception('one') }}{% endif %}",
        ),
        ["<|python_tag|>"],
        [],
    ),
    "mistral": (
        _template(
            "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
            f"[TOOL_CALLS][{_CALL}]"
        ),
        ["[TOOL_CALLS]"],
        [],
    ),
    "mistral_v11": (
        _template(f"[TOOL_CALLS]{_NAME}[ARGS]{_OBJECT}"),
        ["[TOOL_CALLS]", "[ARGS]"],
        [],
    ),
    "deepseek_r1": (
        _template(f"{CALL}function{SEP}{_NAME}\n```json\n{_TEXT}\n```", tools="") + "<think>\n",
        [],
        [BEGIN, END, CALL, END_CALL, SEP, "<think>", "</think>"],
    ),
    "deepseek_v31": (
        _template(f"{CALL}{_NAME}{SEP}{_TEXT}", tools=""),
        [],
        [BEGIN, END, CALL, END_CALL, SEP],
    ),
    "gemma": (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]",
        [],
        [],
    ),
}


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece():
    """Llama 2's kind: a space is put before the text, and rare characters fall back to bytes."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["\u2581", "a", "b", "\u2581a"]
    vocabulary = {name: i for i, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def write_family(folder, family="qwen3", tokenizer=None, **config):
    template, special, added = (FAMILIES | CALL_FAMILIES)[family]
    tokenizer = tokenizer or byte_level()
    tokenizer.add_special_tokens(["</s>", *special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"vocab_size": 300, "max_position_embeddings": 4096} | config
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def load(folder, **options):
    return ModelFiles.load(ServiceSettings(model=str(folder), **options))
