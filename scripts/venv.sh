#!/usr/bin/env bash
# Usage: venv.sh FOLDER REQUIREMENTS...
# Makes FOLDER a virtual environment with those requirements. Does nothing, and needs no network, once it is one.
set -euo pipefail
folder=$1
shift

cat "$@" | cmp -s - "$folder/installed.txt" && exit
echo "Installing $* into $folder"
python3 -m venv "$folder"
"$folder/bin/python" -m pip install --quiet --disable-pip-version-check "${@/#/--requirement=}"
cat "$@" >"$folder/installed.txt"
