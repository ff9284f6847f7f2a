"""What a checkpoint is: its family, its files, and a walk over its layers that holds one at a time."""
