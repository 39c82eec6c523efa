"""What the commands need under SLURM, torchrun and sharded strategies."""
