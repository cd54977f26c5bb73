# One machine, one process for each GPU. Each process holds the whole frozen model.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8 # or pass --num_processes
mixed_precision: "no" # the trainer chooses bf16 itself
dynamo_config:
  dynamo_backend: "NO"
