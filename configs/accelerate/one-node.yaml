# Every GPU of one machine: accelerate launch --config_file one-node.yaml --num_processes N -m valuetree ...
# Precision is valuetree's --dtype, so mixed_precision stays off here.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 8
mixed_precision: "no"
use_cpu: false
