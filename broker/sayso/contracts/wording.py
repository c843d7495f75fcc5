"""What agents are told of a contract, in the same words at every door."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sayso.contracts.contract import Contract

# In the output itself, since some clients show the model nothing else.
FALLBACK_FIELD = "_fallback"
FALLBACK = "The tool failed. This is its declared stand-in, not real data."


def description(contract: "Contract") -> str:
    spec = contract.spec
    errors = ", ".join(f"{code} ({text.rstrip('.')})" if text else code for code, text in spec.errors.items())
    return "\n\n".join(filter(None, [contract.deprecation, spec.description, errors and f"Errors: {errors}."]))
