"""The calls and attributes that conditions ask about, by their last name. Any other call may answer anew each time."""

from __future__ import annotations

#: The same arguments always give the same answer.
FIXED_QUERIES = frozenset(
    {"isinstance", "issubclass", "callable", "type", "bool", "int", "str", "getattr", "getenv", "is_tensor"}
    | {"lower", "upper", "strip", "startswith", "endswith", "dim", "size", "numel"}
    | {"is_available", "device_count", "get_rank", "get_world_size", "is_bf16_supported"}
)
#: The answer changes when the thing that is asked about does.
STATE_QUERIES = frozenset({"len", "hasattr", "get", "exists", "isfile", "isdir", "is_initialized", "is_grad_enabled"})
#: torch changes these without an assignment in sight.
CHANGING_ATTRIBUTES = frozenset({"training", "requires_grad", "grad", "sync_gradients"})
