#!/bin/bash
# Train on a cluster. The arguments are those of `scenewise train`; see docs/cluster.md.
#   sbatch --ntasks=32 deploy/train.sbatch images --out scenes.model
#SBATCH --job-name=scenewise
#SBATCH --ntasks=16
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=2G
#SBATCH --time=02:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# On a disk that every node sees, so that a requeued job resumes.
export SCENEWISE_CACHE="${SCENEWISE_CACHE:-$SLURM_SUBMIT_DIR/scenewise-cache}"

# Both MPICH's and Open MPI's mpirun read the nodes from Slurm, and are the right launcher for
# their own library, which srun may not be.
exec mpirun -n "$SLURM_NTASKS" scenewise train "$@"
