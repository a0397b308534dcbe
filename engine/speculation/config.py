"""`--speculative-config`, with vLLM's field names. Importing it loads no torch."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_DRAFTS = 32
"""For one sequence in one step."""

Method = Literal["ngram", "suffix", "draft_model", "mtp"]


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    method: Method = "ngram"
    """`ngram` and `suffix` both name the look-up in the request's own text."""
    model: str | None = Field(None, min_length=1)
    revision: str | None = None
    quantization: Literal["int8"] | None = None
    """Of a draft model's weights."""
    num_speculative_tokens: int | None = Field(None, ge=1, le=MOST_DRAFTS)
    """The most drafts for one sequence in one step. A step takes fewer where they do not pay."""
    prompt_lookup_min: int = Field(1, ge=1)
    """A shorter match gives no drafts."""
    prompt_lookup_max: int | None = Field(None, ge=1)
    """A longer match counts as no better than one of this length."""

    @property
    def runs_on_ranks(self) -> bool:
        return self.method in ("draft_model", "mtp")

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        if isinstance(given, str):
            try:
                given = json.loads(given)
            except ValueError as error:
                raise ValueError(f"not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ValueError('expected a JSON object, such as {"method": "mtp"}')
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            known = ", ".join(cls.model_fields)
            raise ValueError(f"{unknown[0]!r} is not supported. The fields are {known}")
        fields = {name: value for name, value in given.items() if value is not None}
        if fields.get("model") in ("ngram", "[ngram]"):  # as older versions of vLLM spell it
            if fields.setdefault("method", "ngram") != "ngram":
                raise ValueError(f'the model "ngram" contradicts the method {fields["method"]!r}')
            del fields["model"]
        if "model" in fields:
            fields.setdefault("method", "draft_model")
        if str(fields.get("method")).endswith("_mtp"):  # such as vLLM's deepseek_mtp
            fields["method"] = "mtp"
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method == "draft_model" and self.model is None:
            raise ValueError('the method "draft_model" needs a "model"')
        if self.model is not None and not self.runs_on_ranks:
            raise ValueError(f'the method "{self.method}" takes no "model"')
        if self.revision is not None and self.model is None:
            raise ValueError('"revision" needs a "model"')
        if self.quantization is not None and self.method != "draft_model":
            raise ValueError('"quantization" is only for a draft model')
        if self.prompt_lookup_min > (self.prompt_lookup_max or self.prompt_lookup_min):
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self
