"""How far two whole runs agree, by their values alone: no module, shape or call is paired.

`pool.py` asks whether one side ever computed some numbers. `runs.py` walks back from each side's
output to where its numbers stop being the other's. `evidence.py` has both walks, and
`mending.py` asks whether other weights would mend what they find.
"""
