#!/usr/bin/env bash
# Runs sae-jax on several GPU nodes, and requeues itself until the run is finished. From the clone:
#   sbatch --nodes=4 launch/slurm.sbatch train --config=llm_jp_3_1_8b --out=runs/study
#
#SBATCH --job-name=sae-jax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --output=sae-jax-%j.log
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so the clone is found through the working directory.
sae_jax=${SAE_JAX:-$PWD/.venv/bin/sae-jax}
max_requeues=${MAX_REQUEUES:-20}

refuse() {
  echo "slurm.sbatch: $*" >&2
  exit 2
}
[ $# -gt 0 ] || refuse "give sae-jax's arguments after the file's name, such as: train --out=runs/a"
command -v "$sae_jax" >/dev/null || refuse "$sae_jax is missing; run launch/install.sh cuda,hub or set SAE_JAX"

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export JAX_COORDINATOR_ADDRESS=$first_node:$((20000 + SLURM_JOB_ID % 10000))
export JAX_NUM_PROCESSES=$SLURM_JOB_NUM_NODES

# The time limit's warning reaches only the tasks. A SIGTERM to this shell means that Slurm itself
# is ending the job (scancel or preemption), and then Slurm decides whether it runs again.
ended_by_slurm=
trap 'ended_by_slurm=1' TERM

# The first task to save and exit must not kill the others; --wait still ends those that hang.
status=0
# shellcheck disable=SC2016  # Each task expands its own rank.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --export=ALL \
  --kill-on-bad-exit=0 --wait=300 \
  bash -c 'JAX_PROCESS_ID=$SLURM_PROCID exec "$@"' task "$sae_jax" "$@" || status=$?

if [ "$status" -eq 143 ] && [ -z "$ended_by_slurm" ]; then
  if [ "${SLURM_RESTART_COUNT:-0}" -lt "$max_requeues" ]; then
    echo "slurm.sbatch: the run stopped before its end; requeueing job $SLURM_JOB_ID" >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "slurm.sbatch: unfinished after $max_requeues requeues; submit it again to resume" >&2
  fi
fi
exit "$status"
