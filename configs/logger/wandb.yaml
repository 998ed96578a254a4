name: wandb
