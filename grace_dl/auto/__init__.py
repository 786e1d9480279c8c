"""The spec `auto`, which times several methods in the first training steps and keeps the best.

1. The first steps use the last method of the list, so that a slow link never carries an uncompressed gradient.
2. A few small all-reduces measure the link. The cost model rules out each method whose bytes alone would take too long,
   and picks `allgather` or `alltoall`.
3. The remaining methods take turns for a few training steps each. The residual of one is sent by the next.
4. The gentlest method within 5% of the fastest step wins. Training stays uncompressed unless the gain is larger than
   the spread of the timings. All ranks decide from the same numbers.

Majority votes, `dgc` and methods whose payload varies in size cannot be candidates.
"""
