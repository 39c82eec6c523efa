# A process for each GPU. With no GPU, devices is the number of processes on the CPU.
accelerator: auto
devices: auto
strategy: ddp
num_nodes: 1
