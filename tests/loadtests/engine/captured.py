"""What a real vLLM 0.32 was sent, and what it answered."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

CAPTURES = Path(__file__).parent / "captures"


@dataclass(frozen=True)
class Capture:
    path: str
    sent: dict
    status: int
    content_type: str
    response: str


def capture(name):
    request, head, response = (CAPTURES / f"{name}.txt").read_text().split("\n\n", 2)
    line, sent = request.split("\n")
    content_type = re.search("content-type: (.*)", head)[1]
    return Capture(line.split()[1], json.loads(sent), int(head.split()[1]), content_type, response)
