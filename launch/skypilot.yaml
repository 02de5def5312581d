# A managed spot job on a TPU slice. From the clone:
#   sky jobs launch launch/skypilot.yaml --env OUT=gs://my-bucket/study
name: sae-jax

workdir: .

resources:
  infra: gcp
  accelerators: tpu-v5p-128
  accelerator_args:
    runtime_version: v2-alpha-tpuv5
  use_spot: true
  job_recovery:
    # 143 is a run that saved on SIGTERM. One more try covers a host that crashed on losing a peer.
    recover_on_exit_codes: [143]
    max_restarts_on_errors: 1

envs:
  OUT: null  # Required.
  CONFIG: llm_jp_3_1_8b
  ARGS: ""  # More flags for `sae-jax train`, quoted as in a shell.

secrets:
  HF_TOKEN: ""  # `--secret HF_TOKEN` takes the value from your environment.

setup: |
  case $OUT in
    gs://?*) bash launch/install.sh tpu,gcs,hub ;;
    *) echo "OUT must be a gs:// path, or the checkpoints are lost with the slice" >&2; exit 2 ;;
  esac

run: |
  eval "set -- $ARGS" &&
    .venv/bin/sae-jax train --config="$CONFIG" "$@" --out="$OUT" --distributed
