"""Keys, tokens and passwords."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

from tercel.guards._builtin._credentials import CREDENTIAL, JWT, PRIVATE_KEY, TOKEN, URL_PASSWORD
from tercel.guards._builtin._scanning import ScanAction, ScanningOrbital, ScanOptions
from tercel.guards._builtin._shapes import choose


class SecretsOrbital(ScanningOrbital):
    """Redacts or blocks secrets, known by their form or by the name that they are given to.

    Args:
        kinds: some of `private_key`, `token`, `jwt`, `url_password` and `credential`; by default,
            all.
    """

    _reason = "secret"
    _sought = "a secret"

    def __init__(
        self,
        *,
        kinds: Iterable[str] | None = None,
        action: ScanAction = "redact",
        **options: Unpack[ScanOptions],
    ) -> None:
        super().__init__(action=action, **options)
        self._detectors = choose(kinds, (PRIVATE_KEY, TOKEN, JWT, URL_PASSWORD, CREDENTIAL))
        self.kinds = tuple(one.kind for one in self._detectors)

    def config(self) -> dict[str, Any]:
        return super().config() | {"kinds": self.kinds}
