#!/bin/bash
# Train until the run is finished, however often the job is preempted or runs out of time.
#
# usage: sbatch [--nodes N --ntasks-per-node N --gpus-per-node N ...] train.sbatch CONFIG RUN_DIR
#
#SBATCH --job-name=muond
#SBATCH --requeue
#SBATCH --open-mode=append
# Sent to the ranks before the time limit. Allow for a step and two saves.
#SBATCH --signal=USR1@300
set -u
config=${1:?give the config file} run_dir=${2:?give the folder of the run}
record=$run_dir/slurm-$SLURM_JOB_ID.starts
most_fruitless_starts=3

# Prints how many starts in a row have found the same newest checkpoint, this one included.
count_starts() {
    local newest
    newest=$(readlink "$run_dir/checkpoints/latest") || newest=none
    mkdir -p "$run_dir" && echo "$newest" >> "$record" && grep --count -xF -- "$newest" "$record"
}

starts=$(count_starts) || exit 1
if ((starts > most_fruitless_starts)); then
    echo "$most_fruitless_starts starts in a row saved no progress; giving up" >&2
    exit 1
fi

# Slurm's other fences can let a rank go before all have arrived, and its messages crash the rest.
export SLURM_PMIX_FENCE=ring
# If this shell died of TERM, Slurm would kill the ranks during their save.
trap : TERM
srun --mpi=pmix --kill-on-bad-exit=1 muond --config "$config" --run-dir "$run_dir"
status=$?

# srun also exits 0 when it could not launch the ranks. Then they have recorded no status.
if ((status == 0)) && [[ ! $run_dir/status.json -nt $record ]]; then
    status=1
fi

case $status in
0 | 65 | 70 | 78) exit $status ;; # finished or stopped; bad data; diverged; a bad config
esac

# After scancel the job is no longer RUNNING, and neither is one that Slurm requeues by itself.
if [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
    echo "muond ended with status $status; requeueing" >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
