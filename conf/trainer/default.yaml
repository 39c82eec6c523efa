# One device, of whichever accelerator there is.
accelerator: auto
devices: 1
strategy: auto
num_nodes: 1
