"""The routes that load and unload LoRA adapters. Each changes a map of name to path, or refuses."""

from loadtests.engine.options import Options
from loadtests.engine.prompts import Json
from loadtests.engine.wire.base import error_body

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

MISSING = "missing"
"""There is no adapter at a path that has this in it."""


def load(body: Json, adapters: dict[str, str], options: Options) -> tuple[int, Json | bytes]:
    name, path = _text(body, "lora_name"), _text(body, "lora_path")
    if not name or not path:
        return _invalid("Both 'lora_name' and 'lora_path' must be provided.")
    if name == options.model:
        return _invalid(f"The lora adapter '{name}' conflicts with a served base model.")
    if name in adapters and not body.get("load_inplace"):
        return _invalid(
            f"The lora adapter '{name}' has already been loaded. "
            "If you want to load the adapter in place, set 'load_inplace' to True."
        )
    if not options.max_loras:
        cause = "LoRA is not enabled. Use --enable-lora to enable LoRA."
        return 500, error_body(500, f"Call to add_lora method failed: {cause}")
    if MISSING in path:
        return 404, error_body(404, f"Loading lora {name} failed: No adapter found for {path}")
    adapters[name] = path
    return 200, f"Success: LoRA adapter '{name}' added successfully.".encode()


def unload(body: Json, adapters: dict[str, str]) -> tuple[int, Json | bytes]:
    """Requests that are using the adapter go on."""
    if not (name := _text(body, "lora_name")):
        return _invalid("'lora_name' needs to be provided to unload a LoRA adapter.")
    if adapters.pop(name, None) is None:
        return 404, error_body(404, f"The lora adapter '{name}' cannot be found.")
    return 200, f"Success: LoRA adapter '{name}' removed successfully.".encode()


def at_start(options: Options) -> dict[str, str]:
    """Like vLLM, a replica does not start if one of its `lora_modules` cannot be loaded."""
    adapters: dict[str, str] = {}
    for name, path in options.lora_modules.items():
        _, answer = load({"lora_name": name, "lora_path": path}, adapters, options)
        if isinstance(answer, dict):
            raise ValueError(answer["error"]["message"])
    return adapters


def _text(body: Json, field: str) -> str:
    if not isinstance(value := body.get(field), str):
        raise TypeError(f"{field} must be a string")
    return value


def _invalid(message: str) -> tuple[int, Json]:
    return 400, {"error": error_body(400, message)["error"] | {"type": "InvalidUserInput"}}
