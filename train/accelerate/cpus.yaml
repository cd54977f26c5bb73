# Two CPU processes on one machine, over gloo. Give the script --device cpu if the machine also has a GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU # accelerate's name for launching through torchrun; its MULTI_CPU needs MPI
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
dynamo_config:
  dynamo_backend: "NO"
