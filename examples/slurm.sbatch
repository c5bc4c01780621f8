#!/bin/bash
# One rank per GPU on two nodes. Submit it from this folder, with pynccl's environment active:
#
#     sbatch slurm.sbatch
#
# Options given to sbatch override these. For CPUs on one node:
#
#     sbatch --nodes=1 --gres=none slurm.sbatch
#
#SBATCH --job-name=conjugate-gradient
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --time=00:10:00

set -euo pipefail

# Give up on a rank that has been silent for two minutes, rather than use up the allocation.
export PYNCCL_TIMEOUT=120

# If the nodes do not share your home folder, the ranks need a secret with which to meet:
#     export PYNCCL_SECRET=$(openssl rand -hex 32)

# Without srun the script would run once, as a job of one rank. Without --kill-on-bad-exit,
# Slurm leaves the other ranks running when one fails. For CPUs on several nodes, add the
# --mpi= that your MPI needs, such as --mpi=pmix.
srun --kill-on-bad-exit=1 python conjugate_gradient.py "$@"
