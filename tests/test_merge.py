"""scripts/merge.py, on small trees of parts."""

import subprocess
import sys
from pathlib import Path

import pytest

MERGE = Path(__file__).resolve().parent.parent / "scripts/merge.py"


def write_part(folder, name, summary, *lines):
    path = folder / "src" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([f"// {summary}", "#pragma once", "", *lines, ""]))


def merge(folder, *arguments):
    command = [sys.executable, MERGE, "--entry", "src/marvin.hpp", "--output", "marvin.hpp", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def tree(tmp_path):
    write_part(tmp_path, "marvin.hpp", "The whole.", '#include "top/b.hpp"', '#include "base/a.hpp"', "using B = int;")
    write_part(tmp_path, "base/a.hpp", "First.\n// More on it.", "#include <vector>", "inline int a() { return 1; }")
    write_part(
        tmp_path,
        "top/b.hpp",
        "Second.",
        "#include <vector>",
        "#ifdef OPTIONAL",
        "#include <optional.h>",
        "#endif",
        "#include <string>",
        '#include "../base/a.hpp"',
        "inline int b() { return a(); }",
    )
    return tmp_path


@pytest.fixture
def merged(tree):
    result = merge(tree)
    assert result.returncode == 0, result.stderr
    return (tree / "marvin.hpp").read_text()


def test_each_part_comes_once_after_those_it_includes(merged):
    assert merged.count("int a()") == merged.count("#pragma once") == 1
    assert merged.index("int a()") < merged.index("int b()") < merged.index("using B")
    assert '#include "' not in merged


def test_notice_contents_and_banners(merged):
    assert merged.startswith("// The whole.\n//\n// Generated from src/")
    assert "// Contents\n//   base/a.hpp  First.\n//   top/b.hpp   Second.\n" in merged
    assert "// ==== base/a.hpp ==" in merged
    assert "=\n// First.\n// More on it.\n" in merged


def test_only_unconditional_system_includes_are_hoisted(merged):
    assert "#pragma once\n\n#include <string>\n#include <vector>\n" in merged
    assert merged.count("#include <vector>") == 1
    assert "#ifdef OPTIONAL\n#include <optional.h>\n#endif" in merged


def test_check_fails_when_stale_and_writes_nothing(tree, merged):
    assert merge(tree, "--check").returncode == 0
    write_part(tree, "base/a.hpp", "Changed.")
    result = merge(tree, "--check")
    assert result.returncode == 1
    assert "stale" in result.stderr
    assert (tree / "marvin.hpp").read_text() == merged


def test_check_fails_when_the_header_is_absent(tree):
    assert merge(tree, "--check").returncode == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a.hpp:1: a part starts with"),
        ("#pragma once\n", "a.hpp:1: a part starts with"),
        ("// Summary.\nint x;\n", "a.hpp:1: a part starts with"),
        ('// Summary.\n#pragma once\n#include "gone.hpp"\n', 'a.hpp:3: "gone.hpp" is not a part'),
        ('// Summary.\n#pragma once\n#if X\n#include "a.hpp"\n#endif\n', "a.hpp:4: a part is included inside #if"),
        ('// Summary.\n#pragma once\n#include "../top/b.hpp"\n', "cycle: top/b.hpp -> base/a.hpp -> top/b.hpp"),
    ],
)
def test_a_malformed_part_is_named(tree, text, message):
    (tree / "src/base/a.hpp").write_text(text)
    result = merge(tree)
    assert result.returncode == 1
    assert message in result.stderr
    assert not (tree / "marvin.hpp").exists()
