"""Latin squares, the cells that they define, and seating. Nothing here knows of neural networks."""
