"""A proxy's catalog without a tokenizer or a sandbox, for jobs that are token ids already."""

from types import SimpleNamespace

from proxy.metrics import Metrics
from proxy.models.catalog import Catalog


def bare_catalog(settings, tokenizer, metrics=None):
    preparations = SimpleNamespace(
        own=object(), tokenizer=tokenizer, max_model_len=None, keep_only=lambda used: None
    )
    return Catalog(settings, preparations, metrics or Metrics())
