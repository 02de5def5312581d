#!/usr/bin/env bash
# Runs one sae-jax command on a Cloud TPU slice that exists only for that command.
# Written for bash 3.2, which macOS ships: no associative arrays, and an empty array counts as unset.
# shellcheck disable=SC2329  # Two functions are called only by traps.
set -euo pipefail

usage() {
  cat <<'END'
usage: launch/tpu.sh --project=ID --zone=ZONE --type=TYPE [options] -- COMMAND --out=gs://... [flags]

Creates a spot TPU slice, installs this clone on it, runs `sae-jax COMMAND ...` on every worker and
follows the log. Replaces the slice after a preemption, and deletes it when this script ends.

  --project=ID        Google Cloud project
  --zone=ZONE         such as us-east5-a
  --type=TYPE         such as v4-32, v5litepod-16, v5p-128 or v6e-8
  --runtime=VERSION   TPU software version (default: follows --type)
  --name=PREFIX       start of the slice's name (default: sae-jax)
  --on-demand         ask for on-demand capacity instead of spot
  --retries=N         how often to replace a lost slice (default: 10)
  --poll=SECONDS      pause between looks at the slice and the log (default: 30)
  --create-flag=FLAG  one more flag for `queued-resources create`; may be repeated
  --dry-run           print the gcloud commands and run none

HF_TOKEN, if set, reaches the workers in a private file.
END
}

# Messages go to a copy of stderr, because a signal's handler inherits whatever redirection it interrupts.
# They may fail: the terminal can be gone by the time the slice is deleted.
exec 3>&2
say() { echo "tpu.sh: $*" >&3 || true; }
show() { cat "$1" >&3 || true; }

refuse() {
  say "$*"
  exit 2
}

fail() {
  say "$*"
  exit 1
}

# --- Arguments

project='' zone='' type='' runtime='' prefix=sae-jax spot=--spot retries=10 poll=30 dry_run=''
create_flags=()
job=()

parse_arguments() {
  while [ $# -gt 0 ]; do
    case $1 in
      --project | --zone | --type | --runtime | --name | --retries | --poll | --create-flag)
        [ $# -ge 2 ] || refuse "$1 needs a value"
        set -- "$1=$2" "${@:3}"
        continue
        ;;
      --project=*) project=${1#*=} ;;
      --zone=*) zone=${1#*=} ;;
      --type=*) type=${1#*=} ;;
      --runtime=*) runtime=${1#*=} ;;
      --name=*) prefix=${1#*=} ;;
      --retries=*) retries=${1#*=} ;;
      --poll=*) poll=${1#*=} ;;
      --create-flag=*) create_flags+=("${1#*=}") ;;
      --on-demand) spot='' ;;
      --dry-run) dry_run=1 ;;
      -h | --help)
        usage
        exit 0
        ;;
      --)
        shift
        break
        ;;
      *) refuse "unknown option ${1%%=*}; sae-jax's arguments go after --" ;;
    esac
    shift
  done
  [ $# -gt 0 ] || refuse "give sae-jax's arguments after --, such as: -- train --out=gs://bucket/run"
  job=("$@" --distributed)
}

check_options() {
  [ -n "$project" ] || refuse "--project is required"
  [ -n "$zone" ] || refuse "--zone is required"
  [ -n "$type" ] || refuse "--type is required, such as --type=v5p-128"
  [[ $retries =~ ^[0-9]{1,6}$ ]] || refuse "--retries must be a whole number"
  [[ $poll =~ ^[0-9]+([.][0-9]+)?$ ]] || refuse "--poll must be a number of seconds"
  [[ $prefix =~ ^[a-z][a-z0-9-]{0,29}$ ]] ||
    refuse "--name takes up to 30 lower-case letters, digits and hyphens, and starts with a letter"

  [ -z "$runtime" ] || return 0
  case $type in
    v4-*) runtime=tpu-ubuntu2204-base ;;
    v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    v5e-*) refuse "gcloud's name for $type is v5litepod-${type#v5e-}" ;;
    *) refuse "no default runtime for --type=$type; give --runtime" ;;
  esac
}

check_job() {
  local arg previous='' out=''
  case ${job[0]} in
    -* | sae-jax) refuse "what follows -- must start with a command of sae-jax, such as train" ;;
  esac
  for arg in "${job[@]}"; do
    [ "$previous" != --out ] || out=$arg
    case $arg in --out=*) out=${arg#*=} ;; esac
    previous=$arg
  done
  case $out in
    gs://?*) ;;
    *) refuse "--out must be a gs:// path, or checkpoints and results are deleted with the slice" ;;
  esac
}

# gcloud makes this check only when it copies to several workers, which may be after hours in the queue.
check_ssh_agent() {
  local held fingerprint key=~/.ssh/google_compute_engine
  held=$(ssh-add -l 2>/dev/null) || return 0
  [ -f "$key" ] || refuse "gcloud needs its key in your ssh agent: ssh-keygen -f $key && ssh-add $key"
  fingerprint=$(ssh-keygen -lf "$key" | cut -d ' ' -f 2) || return 0
  [[ $held == *"$fingerprint"* ]] || refuse "gcloud needs its key in your ssh agent: ssh-add $key"
}

# --- What the workers get

clone_files() {
  local file
  git ls-files -z --cached --others --exclude-standard | while IFS= read -r -d '' file; do
    case $file in .venv*/* | runs/*) continue ;; esac
    # git still lists a tracked file that was deleted.
    if [ -e "$file" ] || [ -L "$file" ]; then printf './%s\0' "$file"; fi
  done
}

# Packed once, so that a replacement slice resumes with the same code even if the clone has changed.
# Arguments and token travel as files: no remote shell parses them, and no command line shows them.
pack() {
  local clone
  clone=$(cd "$(dirname "$0")/.." && pwd)
  git -C "$clone" rev-parse --git-dir >/dev/null 2>&1 || refuse "$clone is not a git clone"
  mkdir -m 700 "$bundle"
  printf '%s\0' "${job[@]}" >"$bundle/args"
  (umask 077 && printenv HF_TOKEN | grep . >"$bundle/token") || true
  if [ -s "$bundle/token" ] && printf '%s\n' "$@" | grep -Ff "$bundle/token" >/dev/null; then
    refuse "an argument contains your HF_TOKEN; leave it out, the workers get it from the environment"
  fi
  cp "$clone/launch/tpu_worker.sh" "$bundle"
  (cd "$clone" && clone_files | COPYFILE_DISABLE=1 tar -czf "$bundle/clone.tar.gz" --no-recursion --null -T -)
}

# --- gcloud

quoted() {
  local words
  words=$(printf '%q ' "$@")
  echo "${words% }"
}

tpus() {
  set -- gcloud compute tpus "$@" "--project=$project" "--zone=$zone" --quiet
  if [ -n "$dry_run" ]; then quoted "$@"; else "$@" </dev/null; fi
}

request_list() { tpus queued-resources list --limit=1; }
request_field() { tpus queued-resources describe "$slice" "--format=value($1)"; }
request_delete() { tpus queued-resources delete "$slice" --force; }

request_create() {
  tpus queued-resources create "$slice" "--node-id=$slice" "--accelerator-type=$type" \
    "--runtime-version=$runtime" ${spot:+"$spot"} ${create_flags[@]+"${create_flags[@]}"}
}

# Without the timeouts, a connection to a preempted worker hangs.
request_copy() {
  tpus tpu-vm scp --recurse "$bundle" "$slice:" --worker=all \
    --scp-flag=-oConnectTimeout=15 --scp-flag=-oServerAliveInterval=15
}

on_workers() {
  tpus tpu-vm ssh "$slice" --worker=all "--command=bash sae-jax-job/tpu_worker.sh $*" \
    --ssh-flag=-oConnectTimeout=15 --ssh-flag=-oServerAliveInterval=15
}

delete_command() { dry_run=1 request_delete; }

# Runs a request in its own process group, out of Ctrl-C's reach. A creation that was cut short could
# take effect after the clean-up had found nothing to delete.
uninterrupted() {
  local status=0
  set -m
  "$@" >"$errors" 2>&1 &
  request=$!
  set +m
  wait "$request" || status=$?
  request=''
  return "$status"
}

# Sets `state` to the queued resource's state, to GONE, or to UNKNOWN when gcloud gets no answer.
read_state() {
  if ! state=$(request_field state.state 2>"$work/state-errors"); then
    if grep -q NOT_FOUND "$work/state-errors"; then state=GONE; else state=UNKNOWN; fi
  fi
  if [ "$state" = UNKNOWN ] && [ "$last_state" != UNKNOWN ]; then
    show "$work/state-errors"
    say "cannot see $slice, which may be running; still trying"
  fi
  last_state=$state
}

# Whoever deletes a slice wants its cost to stop.
deleted_by_hand() { fail "someone else deleted $slice, so it is not replaced"; }

slice_is_lost() {
  read_state
  case $state in
    FAILED) loss="it failed: $(request_field state.failedData.error.message 2>&1)" ;;
    SUSPENDING | SUSPENDED)
      [ "$(request_field state.stateInitiator 2>/dev/null)" != USER ] || deleted_by_hand
      loss="it was preempted"
      ;;
    DELETING | GONE) deleted_by_hand ;;
    *) return 1 ;;
  esac
}

# In the background, so that a signal need not wait for it.
pause() {
  sleep "$poll" >/dev/null 2>&1 3>&- &
  wait $! || true
}

# --- One slice's life. Each step returns 1, with the reason in `loss`, if a new slice is needed.

create_slice() {
  slice=$1
  say "creating $slice ($type, $zone). If this script is killed, delete it with:"
  say "  $(delete_command)"
  uninterrupted request_create && return 0
  show "$errors"
  fail "could not create $slice"
}

await_slice() {
  local told=''
  until slice_is_lost; do
    [ "$state" = "$told" ] || say "$slice is $state"
    told=$state
    [ "$state" != ACTIVE ] || return 0
    pause
  done
  return 1
}

# A new slice can be ACTIVE before it accepts ssh.
reach_workers() {
  local failures=0
  until "$@" >"$answers" 2>"$errors"; do
    ! slice_is_lost || return 1
    [ "$state" = UNKNOWN ] || failures=$((failures + 1))
    if [ "$failures" -ge 5 ]; then
      show "$errors"
      fail "cannot reach the workers of $slice over ssh"
    fi
    pause
  done
}

start_job() {
  say "copying the clone and starting sae-jax"
  reach_workers request_copy && reach_workers on_workers start || return 1
  workers=$(awk '$1 == "@started" && !seen[$2]++ { n++ } END { print n + 0 }' "$answers")
}

# One word for the whole slice. Once a worker stops, its peers crash, so the likeliest cause wins.
# Success takes an answer from every worker.
job_status() {
  awk -v workers="$workers" '
    $1 == "@status" { status[$2] = $3 }
    END {
      for (host in status) {
        count[status[host]]++
        if (status[host] ~ /^[1-9][0-9]*$/) crash = status[host]
      }
      if (count[2]) print 2
      else if (count[143] || count["lost"]) print "stopped"
      else if (crash) print crash
      else if (count[0] && count[0] >= workers) print 0
      else print "running"
    }' "$answers"
}

print_log() { grep -av '^@status ' "$answers" || true; }

# Sets `result` to the job's exit status.
follow_job() {
  local report=1 silent=0 endings=0
  while :; do
    if on_workers report "$report" >"$answers" 2>"$errors"; then
      print_log
      report=$((report + 1)) silent=0 result=$(job_status)
      case $result in
        running) ;;
        0 | 2) return 0 ;;
        *)
          # The other workers may still be saving, and a preemption shows in the state only after a while.
          ! slice_is_lost || return 1
          endings=$((endings + 1))
          if [ "$endings" -ge 3 ]; then
            [ "$result" = stopped ] || return 0
            loss="a worker was told to stop, or restarted"
            return 1
          fi
          ;;
      esac
    else
      slice_is_lost && break
      # When Google Cloud is out of reach too, the fault is on this side and the job is best left alone.
      [ "$state" = UNKNOWN ] || silent=$((silent + 1))
      [ "$silent" -ne 1 ] || say "a worker does not answer; the job does not depend on this connection"
      if [ "$silent" -ge 10 ]; then
        show "$errors"
        loss="a worker stopped answering"
        break
      fi
    fi
    pause
  done
  print_log
  return 1
}

delete_slice() {
  local failures=0 waits=0
  say "deleting $slice"
  while [ "$failures" -lt 5 ] && [ "$waits" -lt 60 ]; do
    if uninterrupted request_delete; then state=GONE; else read_state; fi
    case $state in
      GONE)
        say "$slice is gone"
        slice=''
        return 0
        ;;
      # A request that is between two states may have to settle before it can be deleted.
      CREATING | PROVISIONING | SUSPENDING | DELETING) waits=$((waits + 1)) ;;
      *) failures=$((failures + 1)) ;;
    esac
    pause
  done
  show "$errors"
  say "!!! COULD NOT DELETE $slice. IT MAY STILL BE RUNNING, AND BILLED. Run:"
  say "!!!   $(delete_command)"
  slice=''
  return 1
}

clean_up() {
  local status=$?
  trap '' INT TERM HUP PIPE
  set +e
  [ -z "$request" ] || wait "$request"
  [ -z "$slice" ] || delete_slice || status=3
  rm -rf "$work"
  exit "$status"
}

interrupted() {
  trap '' INT TERM HUP PIPE
  say "interrupted; cleaning up, which ignores Ctrl-C and can take minutes"
  exit "$1"
}

print_plan() {
  local slice=$1
  echo "# Every worker runs: $(quoted sae-jax "${job[@]}")"
  request_list
  request_create
  request_field state.state
  request_copy
  on_workers start
  on_workers report 1
  request_delete
}

main() {
  parse_arguments "$@"
  check_options
  check_job

  slice='' request='' last_state=''
  work=$(mktemp -d "${TMPDIR:-/tmp}/sae-jax.XXXXXX")
  bundle=$work/sae-jax-job answers=$work/answers errors=$work/errors
  trap clean_up EXIT
  trap 'interrupted 129' HUP
  trap 'interrupted 130' INT
  trap 'interrupted 141' PIPE
  trap 'interrupted 143' TERM
  pack "$@"

  # No other slice has this name, so whatever is deleted under it was created here.
  local name attempt=0
  name=$prefix-$(od -An -N6 -tx1 /dev/urandom | tr -d ' \n')
  if [ -n "$dry_run" ]; then
    print_plan "$name-0"
    exit 0
  fi

  command -v gcloud >/dev/null || refuse "gcloud is not installed"
  check_ssh_agent
  request_list >/dev/null || refuse "cannot list TPUs in $project, $zone; nothing was created"

  until create_slice "$name-$attempt" && await_slice && start_job && follow_job; do
    say "lost $slice: $loss"
    delete_slice || exit 3
    attempt=$((attempt + 1))
    [ "$attempt" -le "$retries" ] || fail "giving up after $attempt slices; the same command resumes the run"
    say "retry $attempt of $retries"
  done
  say "the job ended with status $result"
  exit "$result"
}

main "$@"
