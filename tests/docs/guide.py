"""Reads a guide's fenced blocks, and carries them out in one shell as its reader would.

- A block with `title="NAME"` is saved as that file.
- An `sh` block is run, and must not fail. With `<!-- not run: WHY -->` on the line before, it is left out.
- A `text` block straight after an `sh` block is what that one prints. Its lines must appear, in order.
  `...` stands for anything, and a word with a digit in it for any word, except that a 0 must stay 0.
"""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

_BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<why>[^\n]+) -->\n)?"
    r'```(?P<language>\w+)(?: title="(?P<file>[^"]+)")?\n(?P<body>.*?)^```\n'
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
# A reader repeats these until the fleet has caught up. They change nothing.
_QUERY = re.compile(r"tidegate (status|rollout status|gpu fleet|events|report|usage)\b.*|cat \S+")
_PATIENCE_S = 90


@dataclass(frozen=True)
class Block:
    why: str | None
    language: str
    file: str | None
    body: str
    output: str | None


def blocks(page):
    return [Block(**match.groupdict()) for match in _BLOCK.finditer(page.read_text(encoding="utf-8"))]


def missing_line(shown, printed):
    """The first line of `shown` that `printed` lacks, or None."""
    rest = " ".join(printed.split())
    for line in shown.splitlines():
        found = re.search(" ?".join(map(_pattern, line.split())), rest)
        if not found:
            return line
        rest = rest[found.end() :]
    return None


def _pattern(word):
    if re.fullmatch(r"\W*0\W*", word):
        return rf"(?<!\S){re.escape(word)}(?!\S)"
    if "..." in word:
        return ".*?".join(map(re.escape, word.split("...")))
    return r"(?<!\S)\S+(?!\S)" if re.search(r"\d", word) else re.escape(word)


class Reader:
    def __init__(self, folder, env):
        self._folder = folder
        self._script, self._log = folder / ".block", folder / ".terminal"
        self._log.touch()
        self._shell = subprocess.Popen(
            ["bash"],
            cwd=folder,
            # Unbuffered, `print` writes a line in pieces, and another program's output can land between them.
            env=os.environ | env | {"PYTHONUNBUFFERED": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._shell.stdin.write("set -o pipefail; trap 'failed=yes' ERR\n")

    def follow(self, page):
        for block in blocks(page):
            if block.file:
                (self._folder / block.file).write_text(block.body)
            elif block.language == "sh" and not block.why:
                self._carry_out(block)

    def close(self):
        """Ends whatever a failed guide has left running."""
        for process in psutil.Process(self._shell.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()

    def _carry_out(self, block):
        self._script.write_text(block.body)
        lines = block.body.splitlines()
        repeats, in_background = all(map(_QUERY.fullmatch, lines)), lines[-1].endswith("&")
        deadline = time.monotonic() + _PATIENCE_S
        start, succeeded = self._run()
        while (missing := missing_line(block.output or "", self._printed(start))) or not succeeded:
            if not (repeats or (in_background and succeeded)) or time.monotonic() > deadline:
                break
            time.sleep(0.3)
            if repeats:
                start, succeeded = self._run()
        print(f"$ {block.body}{self._printed(start)}")
        assert succeeded, f"a command failed in:\n{block.body}"
        assert not missing, f"the guide shows {missing!r}, which this did not print:\n{block.body}"

    def _run(self):
        """Returns where the block's output starts in the log, and whether it succeeded."""
        start = self._log.stat().st_size
        redirects = f">>'{self._log}' 2>&1 </dev/null"
        self._shell.stdin.write(f"failed=no; source '{self._script}' {redirects}; echo $failed\n")
        self._shell.stdin.flush()
        return start, self._shell.stdout.readline() == "no\n"

    def _printed(self, start):
        return self._log.read_bytes()[start:].decode(errors="replace")
