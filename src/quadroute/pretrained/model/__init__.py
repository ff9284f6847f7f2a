"""What a checkpoint is: its family, its files, and its layers read one at a time."""
