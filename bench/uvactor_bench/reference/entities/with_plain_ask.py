"""The baseline for an entity call: an `ask` to an ordinary actor."""

from ..actors.def_handlers import WORKLOADS
from ..actors.rounds import ROUND_SIZES, main

if __name__ == "__main__":
    ROUND_SIZES["read"] = ROUND_SIZES["ask"]
    main({"read": WORKLOADS["ask"]})
