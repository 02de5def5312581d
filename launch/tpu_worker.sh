#!/usr/bin/env bash
# The half of tpu.sh that runs on each worker, from a folder with clone.tar.gz, args and token.
set -euo pipefail
cd "$(dirname "$0")"
host=$(hostname)

# gcloud repeats a command whose connection dropped, so a second call must start nothing.
start() {
  if mkdir started 2>/dev/null; then
    # Otherwise systemd removes the job's shared memory when the last ssh login ends.
    sudo -n loginctl enable-linger "$(id -un)" >/dev/null 2>&1 || true
    : >log
    set -m
    nohup bash tpu_worker.sh supervise </dev/null >>log 2>&1 &
    echo $! >pid
  fi
  echo "@started $host"
}

run() {
  local arg args=()
  while IFS= read -r -d '' arg; do args+=("$arg"); done <args

  echo "installing"
  # Status 2 is kept for sae-jax's own refusals.
  { mkdir clone && tar -xzf clone.tar.gz -C clone && bash clone/launch/install.sh tpu,gcs,hub; } || return 1

  if [ -s token ]; then
    HF_TOKEN=$(cat token)
    export HF_TOKEN
  fi
  cd clone
  PYTHONUNBUFFERED=1 .venv/bin/sae-jax "${args[@]}"
}

supervise() {
  local status=0
  (run) || status=$?
  # `report` sends whole lines only.
  [ -z "$(tail -c 1 log)" ] || echo
  echo "$status" >status.new
  mv status.new status
}

# Prints the log since report number $1 - 1, then the job's status. Asking for the same number again
# repeats those lines, so a dropped connection loses none.
report() {
  local status=running sent=0 lines
  [[ $(ps -ww -o args= -p "$(cat pid)") == *tpu_worker.sh* ]] || status=lost
  [ ! -f status ] || status=$(cat status)

  [ ! -f "sent.$(($1 - 1))" ] || sent=$(cat "sent.$(($1 - 1))")
  lines=$(($(wc -l <log)))
  echo "$lines" >"sent.$1"
  rm -f "sent.$(($1 - 2))"
  awk -v from="$sent" -v to="$lines" -v host="$host" 'NR > from && NR <= to { print "[" host "] " $0 }' log
  echo "@status $host $status"
}

case ${1:-} in
  start | supervise | report) "$@" ;;
  *)
    echo "tpu_worker.sh is run by launch/tpu.sh" >&2
    exit 2
    ;;
esac
