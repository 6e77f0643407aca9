# Several machines. Each passes its own --machine_rank, and all the same --main_process_ip; see slurm.sbatch.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
