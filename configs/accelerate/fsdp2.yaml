# Shards training over one machine's GPUs, for --lora false on a model that does not fit one of them:
#   TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 accelerate launch --config_file fsdp2.yaml --num_processes N -m valuetree train ...
# valuetree shards each layer itself, and reads only the version from fsdp_config.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
num_machines: 1
num_processes: 8
mixed_precision: bf16
use_cpu: false
