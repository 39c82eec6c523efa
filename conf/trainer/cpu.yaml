# One process on the CPU.
accelerator: cpu
devices: 1
strategy: auto
num_nodes: 1
