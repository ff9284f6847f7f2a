"""What a model does with a text: loads, overlap of experts, quality and speed. Nothing here changes it."""
