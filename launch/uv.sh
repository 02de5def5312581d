#!/usr/bin/env bash
# Runs uv with the given arguments. If PATH has no uv that knows Python 3.14, installs one into .venv-uv.
set -euo pipefail

uv_directory=$(cd "$(dirname "$0")/.." && pwd)/.venv-uv

for uv in uv "$uv_directory/bin/uv"; do
  case $("$uv" --version 2>/dev/null) in
    '' | 'uv 0.'[0-8].*) ;;
    *) exec "$uv" "$@" ;;
  esac
done

echo "Installing uv into $uv_directory" >&2
# Inside the clone, pyenv's python3 obeys .python-version, and fails if that version is not installed.
if ! (cd / && PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --upgrade --target "$uv_directory" uv >&2); then
  echo "uv.sh: python3 -m pip could not install uv; put uv 0.9 or later on PATH, or install pip" >&2
  exit 1
fi
exec "$uv_directory/bin/uv" "$@"
