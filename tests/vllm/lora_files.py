"""Writes small LoRA adapters for SmolLM2-135M, with random weights."""

import json
import random
import struct

RANK, LAYERS, HIDDEN_SIZE, VALUE_SIZE = 8, 30, 576, 192


def write_adapter(directory, seed):
    """The weights are large enough to change a greedy answer, and small enough to leave it English."""
    numbers, header, data = random.Random(seed), {}, bytearray()
    for layer in range(0, LAYERS, 5):
        for matrix, shape in {"A": (RANK, HIDDEN_SIZE), "B": (VALUE_SIZE, RANK)}.items():
            weights = [numbers.gauss(0, 0.11) for _ in range(shape[0] * shape[1])]
            start = len(data)
            data += struct.pack(f"<{len(weights)}f", *weights)
            name = f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{matrix}.weight"
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    directory.mkdir()
    index = json.dumps(header).encode()
    (directory / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(index)) + index + data)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["v_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return str(directory)
