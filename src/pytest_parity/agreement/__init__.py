"""How far two whole runs agree, by their values alone: no module, shape or call is paired.

`pool.py` asks whether one side ever computed some numbers. `lookup.py` walks back from a side's
output to where its numbers stop being the other's, and `evidence.py` has both walks. `mending.py`
asks whether other weights mend what they find. It tries the recipes that `proposals.py` makes for
the weights around that point.
"""
