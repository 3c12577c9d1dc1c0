#!/usr/bin/env python3
"""Merges the parts under src/ into the single header marvin.hpp."""

import argparse
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NOTICE = "// Generated from src/ by scripts/merge.py. To change Marvin itself, edit the parts there and merge again."
LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
SYSTEM_INCLUDE = re.compile(r"#\s*include\s*<([^>]+)>")
CONDITION_START = re.compile(r"\s*#\s*if")
CONDITION_END = re.compile(r"\s*#\s*endif")


class MergeError(Exception):
    """A part breaks the conventions that merging relies on."""


@dataclass
class Part:
    name: str
    comment: list[str]
    body: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        return self.comment[0].removeprefix("// ")


class Merger:
    """Reads parts depth first, so that each comes once and after all those it includes."""

    def __init__(self, entry: Path) -> None:
        self.folder = entry.parent
        self.parts: dict[Path, Part] = {}
        self.system_headers: set[str] = set()
        self.read(entry, ())

    def read(self, path: Path, includers: tuple[Path, ...]) -> None:
        if path in includers:
            cycle = (*includers[includers.index(path) :], path)
            raise MergeError("include cycle: " + " -> ".join(map(self.name, cycle)))
        if path in self.parts:
            return
        lines = path.read_text(encoding="utf-8").splitlines()
        start = next((i for i, line in enumerate(lines) if line and not line.startswith("//")), 0)
        if not lines or not lines[0].startswith("// ") or lines[start] != "#pragma once":
            raise MergeError(f"{path}:1: a part starts with a '// summary' comment, then '#pragma once'")

        part = Part(self.name(path), [line for line in lines[:start] if line])
        depth = 0
        for number, line in enumerate(lines[start + 1 :], start + 2):
            depth += bool(CONDITION_START.match(line)) - bool(CONDITION_END.match(line))
            if local := LOCAL_INCLUDE.match(line):
                included = (path.parent / local[1]).resolve()
                if depth:
                    raise MergeError(f"{path}:{number}: a part is included inside #if; move the #if into that part")
                if not included.is_file() or not included.is_relative_to(self.folder):
                    raise MergeError(f'{path}:{number}: "{local[1]}" is not a part under {self.folder}')
                self.read(included, (*includers, path))
            elif (system := SYSTEM_INCLUDE.match(line)) and not depth:
                self.system_headers.add(system[1])
            else:
                part.body.append(line)
        self.parts[path] = part

    def name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def text(self) -> str:
        *parts, entry = self.parts.values()
        width = max((len(part.name) for part in parts), default=0)
        lines = [*entry.comment, "//", NOTICE, "//", "// Contents"]
        lines += [f"//   {part.name:{width}}  {part.summary}" for part in parts]
        lines += ["#pragma once", ""]
        # Libraries' headers (those with an extension) first, then the standard ones.
        for has_extension in (True, False):
            lines += [f"#include <{name}>" for name in sorted(self.system_headers) if ("." in name) == has_extension]
            lines.append("")
        for part in parts:
            lines += [banner(part.name), *part.comment, "", *part.body, ""]
        if any(entry.body):
            lines += [banner(entry.name), "", *entry.body]
        return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).rstrip() + "\n"


def banner(name: str) -> str:
    return f"// ==== {name} ".ljust(120, "=")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the header is stale")
    parser.add_argument("--entry", type=Path, default=ROOT / "src/marvin.hpp", help="the part that includes the rest")
    parser.add_argument("--output", type=Path, default=ROOT / "marvin.hpp", help="the merged header")
    arguments = parser.parse_args()
    try:
        merged = Merger(arguments.entry.resolve()).text().encode()
        if arguments.output.is_file() and arguments.output.read_bytes() == merged:
            return
        if arguments.check:
            raise MergeError(f"{arguments.output} is stale; run scripts/merge.py")
        arguments.output.write_bytes(merged)
    except (MergeError, OSError) as error:
        sys.exit(f"merge.py: {error}")


if __name__ == "__main__":
    main()
