"""A tenant is a team or an application, with its own keys, cache, share and limits."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from protocol.jobs import DEFAULT_TENANT, Salt, TenantSalt


class Tenant(Struct, frozen=True, omit_defaults=True):
    """Without arguments, it is the tenant of --api-key, and of a service that asks for no key."""

    name: str = DEFAULT_TENANT
    share: float = 1.0
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    models: frozenset[str] | None = None
    """None is all."""
    cache: str | None = None
    """The name of its cache, if that is not its own name."""

    def may_use(self, names: Iterable[str]) -> bool:
        """Whether it may use the model that has these names."""
        return self.models is None or not self.models.isdisjoint(names)

    def salt(self, cache_salt: str | None) -> Salt:
        cache = self.cache or self.name
        return cache_salt if cache == DEFAULT_TENANT else TenantSalt(cache, cache_salt)


class Caller(NamedTuple):
    tenant: Tenant
    owner: str
    """The digest under which its responses are stored."""
    is_operator: bool = False
    """It sent the cluster secret."""

    @property
    def confined_to(self) -> Tenant | None:
        """The tenant whose figures it may see. An operator sees everyone's."""
        return None if self.is_operator else self.tenant
