"""How a worker tells whether a converted model gives the right outputs."""
