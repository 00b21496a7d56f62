#!/bin/bash
# Submit from the project's root, with its environment active. No srun is needed.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4

exec safelaunch examples/train.py "$@"
