# Arguments of Lightning's Trainer, all at their defaults.
