# Several machines. Run the same command on each, adding --machine_rank and --main_process_ip.
# Only machine 0 writes to --output, so no shared disk is needed.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16 # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no" # the trainer chooses bf16 itself
dynamo_config:
  dynamo_backend: "NO"
