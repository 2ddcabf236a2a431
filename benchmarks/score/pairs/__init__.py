"""Small pairs with every kind of side, and the number of runs that a verdict on each takes."""
