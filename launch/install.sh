#!/usr/bin/env bash
# Installs this clone into its .venv with the given extras, whatever Python the machine has.
set -euo pipefail

editable=
if [ "${1:-}" = --editable ]; then
  editable=$1
  shift
fi
if [ $# -ne 1 ]; then
  echo "usage: launch/install.sh [--editable] EXTRAS, such as tpu,gcs,hub or cuda,hub, or '' for none" >&2
  exit 2
fi
cd "$(dirname "$0")/.."

required_version=$(cat .python-version)
installed_version=$(.venv/bin/python -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null || true)
if [ "$installed_version" != "$required_version" ]; then
  [ ! -e .venv ] || echo "install.sh: rebuilding .venv, whose Python is ${installed_version:-missing}, with $required_version" >&2
  # uv downloads the interpreter, without root, if the machine lacks it. --seed adds pip, for later extras.
  bash launch/uv.sh venv --quiet --clear --seed --python "$required_version" .venv
fi

requirement=.${1:+[$1]}
if [ -n "$editable" ]; then
  # uv always rebuilds a path that is an argument. One in a requirements file is skipped if it is up to date.
  bash launch/uv.sh pip install --quiet --python .venv/bin/python --requirements - <<<"--editable $requirement"
else
  bash launch/uv.sh pip install --quiet --python .venv/bin/python "$requirement"
fi
