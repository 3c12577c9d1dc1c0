#!/usr/bin/env bash
# Builds what is stale and runs the tests, on the GPU too when there is one. Arguments go on to pytest.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
build=${MARVIN_BUILD:-build}

# A failure before pytest reports counts as one failed test.
summary="0 passed, 1 failed, 0 skipped"
report=$(mktemp)
trap 'rm -f "$report"; echo "$summary"' EXIT

python=python3
if ! python3 -c 'import numpy, pytest' 2>/dev/null; then
  scripts/venv.sh "$build/venv" tests/requirements.txt
  python=$build/venv/bin/python
  # PyTorch is too large to install for test_pytorch.py alone, but one that is already here is worth borrowing.
  if packages=$(python3 -c 'import torch; print(torch.__path__[0] + "/..")' 2>/dev/null) &&
    PYTHONPATH=$packages "$python" -c 'import numpy, torch' 2>/dev/null; then
    export PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH}
  fi
fi
tests/build.sh

status=0
"$python" -m pytest -o testpaths=tests --junitxml="$report" "$@" || status=$?
[[ -s $report ]] || exit 1
counts=$("$python" - "$report" "$status" <<'END'
import sys
from xml.etree import ElementTree

cases = [{child.tag for child in case} for case in ElementTree.parse(sys.argv[1]).iter("testcase")]
failed = sum(bool(tags & {"failure", "error"}) for tags in cases)
skipped = sum("skipped" in tags and not tags & {"failure", "error"} for tags in cases)
print(f"{len(cases) - failed - skipped} passed, {max(failed, int(sys.argv[2] != '0'))} failed, {skipped} skipped")
END
)
summary=$counts
exit "$status"
