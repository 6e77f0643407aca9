#!/bin/bash
# From the checkout, with its environment active, on a file system that all nodes share:
#   sbatch configs/slurm.sbatch run --config paper --prompts DIR --output_dir OUT
#   sbatch configs/slurm.sbatch train --config my.yaml --output_dir RUN --resume
# Pre-empted, or near its time limit, the job saves and is requeued, and the same command then resumes.
#SBATCH --job-name=valuetree
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -u

# torchrun would kill the processes 30 s after a signal. Give them all the notice that SLURM gives, to save in.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

main_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# This is in single quotes so that each node fills in its own rank and network interface.
# Left alone, gloo binds to the address of the node's name, which is often loopback. So it gets the
# interface of the default route, unless you export GLOO_SOCKET_IFNAME yourself.
on_each_node='
interface=${GLOO_SOCKET_IFNAME:-$(awk "\$2 == \"00000000\" { print \$1; exit }" /proc/net/route)}
if [ -n "$interface" ]; then export GLOO_SOCKET_IFNAME=$interface; fi
exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"'
srun --kill-on-bad-exit=1 bash -c "$on_each_node" _ \
    --config_file configs/accelerate/many-nodes.yaml \
    --num_machines "$SLURM_NNODES" \
    --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$main_node" \
    -m valuetree "$@" &
step=$!

save_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"  # Reaches the job's steps, and not this script.
    wait "$step"
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
}
trap save_and_requeue USR1
# On pre-emption SLURM signals the processes and requeues by itself; this script only has to outlast their saving.
trap 'wait "$step"; exit' TERM
wait "$step"
