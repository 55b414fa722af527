"""The one parser of Kubernetes quantities, such as 500m or 8Gi. The server cannot use the Kubernetes client's."""

import re
from collections.abc import Mapping
from decimal import Decimal

MULTIPLIERS: Mapping[str, Decimal] = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), start=-3)},
    **{f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", start=1)},
}

_QUANTITY = re.compile(rf"\+?((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{{1,2}})?)({'|'.join(MULTIPLIERS)})")


def parse_quantity(written: object) -> Decimal | None:
    """Returns None for what Kubernetes would not take as the amount of a resource, negative numbers included."""
    match = _QUANTITY.fullmatch(str(written))
    return Decimal(match[1]) * MULTIPLIERS[match[2]] if match else None
