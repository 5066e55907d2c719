"""Personal data that has a form by which to know it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

from tercel._settings import require_names
from tercel.guards._builtin._addresses import EMAIL, IP
from tercel.guards._builtin._numbers import CARD, IBAN, NATIONAL_ID
from tercel.guards._builtin._phones import phone_detector
from tercel.guards._builtin._scanning import ScanAction, ScanningOrbital, ScanOptions
from tercel.guards._builtin._shapes import choose


class PersonalDataOrbital(ScanningOrbital):
    """Redacts or blocks personal data. It does not find names or street addresses.

    Args:
        kinds: some of `email`, `card`, `iban`, `national_id`, `ip` and `phone`; by default, all.
        regions: the countries whose telephone numbers are found without their country's code.
    """

    _reason = "personal_data"
    _sought = "personal data"

    def __init__(
        self,
        *,
        kinds: Iterable[str] | None = None,
        action: ScanAction = "redact",
        regions: Iterable[str] = ("US", "GB"),
        **options: Unpack[ScanOptions],
    ) -> None:
        super().__init__(action=action, **options)
        self.regions = tuple(region.upper() for region in require_names("regions", regions))
        # Where two find the same text, the first names it; a phone number has no checksum.
        known = (EMAIL, CARD, IBAN, NATIONAL_ID, IP, phone_detector(self.regions))
        self._detectors = choose(kinds, known)
        self.kinds = tuple(one.kind for one in self._detectors)

    def config(self) -> dict[str, Any]:
        return super().config() | {"kinds": self.kinds, "regions": self.regions}
