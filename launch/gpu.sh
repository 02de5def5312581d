#!/usr/bin/env bash
# Installs the clone, checks the GPU's numerics and trains. Arguments go to `sae-jax train`.
set -euo pipefail

clone=$(cd "$(dirname "$0")/.." && pwd)

# Without a working driver JAX falls back to the CPU, and the run would only look slow.
if ! nvidia-smi -L; then
  echo "gpu.sh: nvidia-smi finds no GPU; check the NVIDIA driver" >&2
  exit 2
fi
driver_version=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | sed -n 1p)
if [[ $driver_version =~ ^([0-9]+)\. ]] && [ "${BASH_REMATCH[1]}" -lt 580 ]; then
  echo "gpu.sh: the NVIDIA driver is $driver_version; CUDA 13 requires 580 or later" >&2
  exit 2
fi

config=--config=llm_jp_3_1_8b_one_gpu
out=--out=runs/one_gpu
for arg in "$@"; do
  case $arg in
    --config | --config=*) config= ;;
    --out | --out=*) out= ;;
  esac
done

bash "$clone/launch/install.sh" cuda,hub
"$clone/.venv/bin/sae-jax" check_device --out=runs/check
exec "$clone/.venv/bin/sae-jax" train ${config:+"$config"} ${out:+"$out"} "$@"
