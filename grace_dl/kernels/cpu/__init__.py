"""Kernels for host memory: serial Numba loops that vectorise, release the GIL and are cached on disk."""

from grace_dl.kernels.cpu.bins import bin_by_quantiles, bin_by_table, decode_bins
from grace_dl.kernels.cpu.dense import (
    add_scaled,
    clip,
    compensate,
    find_peak,
    narrow,
    share,
    square_norm,
    widen,
)
from grace_dl.kernels.cpu.fixed_point import decode_fixed_point, encode_fixed_point
from grace_dl.kernels.cpu.levels import (
    block_norms,
    clipped_peak,
    decode_levels,
    round_to_levels,
)
from grace_dl.kernels.cpu.low_rank import expand, normalise, orthogonalise, project_columns, project_rows
from grace_dl.kernels.cpu.narrow_entries import pack_entries, unpack_entries
from grace_dl.kernels.cpu.outer import add_momentum, outer_step, outer_step_at, subtract
from grace_dl.kernels.cpu.powers import decode_powers, round_to_powers
from grace_dl.kernels.cpu.scratch import scratch
from grace_dl.kernels.cpu.select import select_at_least, select_largest, select_largest_drift, select_side
from grace_dl.kernels.cpu.signs import decode_signs, majority, pack_signs, side_means, subtract_signs
from grace_dl.kernels.cpu.sparse import clear_at, random_positions, scatter, scatter_rising, take

__all__ = [
    "add_momentum",
    "add_scaled",
    "bin_by_quantiles",
    "bin_by_table",
    "block_norms",
    "clear_at",
    "clip",
    "clipped_peak",
    "compensate",
    "decode_bins",
    "decode_fixed_point",
    "decode_levels",
    "decode_powers",
    "decode_signs",
    "encode_fixed_point",
    "expand",
    "find_peak",
    "majority",
    "narrow",
    "normalise",
    "orthogonalise",
    "outer_step",
    "outer_step_at",
    "pack_entries",
    "pack_signs",
    "project_columns",
    "project_rows",
    "random_positions",
    "round_to_levels",
    "round_to_powers",
    "scatter",
    "scatter_rising",
    "scratch",
    "select_at_least",
    "select_largest",
    "select_largest_drift",
    "select_side",
    "share",
    "side_means",
    "square_norm",
    "subtract",
    "subtract_signs",
    "take",
    "unpack_entries",
    "widen",
]
