# Every GPU of one machine:
#   TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 accelerate launch --config_file one-node.yaml --num_processes N -m valuetree ...
# With mixed_precision off, --dtype auto takes bf16 on a GPU that has it.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 8
mixed_precision: "no"
use_cpu: false
