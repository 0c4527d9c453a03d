#!/usr/bin/env bash
#SBATCH --job-name=torchcrash
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=2
#SBATCH --time=00:45:00
#
# sbatch upgrade.sbatch OLD_ENVIRONMENT NEW_ENVIRONMENT
# Both are built beforehand, since compute nodes often reach no index. pytest is on the path.
set -euo pipefail

out=torchcrash-$SLURM_JOB_ID

# What the old environment does is the baseline, whether or not the headers expect it.
pytest --torchcrash --torchcrash-cuda=require --torchcrash-python="$1" --torchcrash-out="$out/old" ||
    [ $? = 1 ]
pytest --torchcrash --torchcrash-cuda=require --torchcrash-python="$2" --torchcrash-out="$out/new" \
    --torchcrash-baseline="$out/old"
