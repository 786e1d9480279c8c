"""Judges a program by its ranks' records.

- Any method: the ranks' weights agree bit for bit after every step, and nothing warns. When updates are exchanged, the
  shared weights must agree instead.
- Lossless: the weights are those of the same program without grace_dl, to a thousandth of how far they moved (a
  twentieth with a bfloat16 layer). A sparse embedding may also differ by four roundings of its weights.
- Lossy: a run that is saved and resumed ends bit-identical. `auto` and three ranks of Horovod are exempt, since they
  are not deterministic.
- With a residual: what was applied plus what is held equals what was computed, since the tensor's last non-finite step.
"""

import numpy as np

from support.update_rule import Rule, assert_follows

_EFSIGNSGD_RATE = 0.1
#: Parts of the warnings that these programs get without grace_dl too.
_OF_TORCH = ("`lr_scheduler.step()` before", "Sparse invariant checks")


def judge(program, records):
    _ranks_agree(records, "shared" if program.every else "weights")
    for record in records:
        alarms = [message for message in record["warnings"] if not any(words in message for words in _OF_TORCH)]
        assert not alarms, f"a sound program got the warnings {alarms}"
        if program.is_lossless:
            _equals_the_plain_program(program, record)
        elif program.resumes_exactly:
            _assert_identical(record["resumed"], record["end"], "after a resume")
    if program.follows_rule:
        _follows_the_rule(program, records)
    if program.conserves:
        (_loses_no_update if program.every else _loses_nothing)(program, records)


def _assert_identical(ours, theirs, when):
    differing = [name for name in ours if not np.array_equal(ours[name], theirs[name])]
    assert not differing, f"{differing} differ, or are not finite, {when}"


def _longest(records):
    """Of a rank that did not join early."""
    return max(records, key=lambda record: len(record["history"]))["history"]


def _ranks_agree(records, key):
    for record in records:
        for step, (ours, theirs) in enumerate(zip(record["history"], _longest(records))):
            _assert_identical(ours[key], theirs[key], f"between ranks in step {step}")
        _assert_identical(record["end"], records[0]["end"], "between ranks at the end")


def _equals_the_plain_program(program, record):
    """But for the rounding of sums, which can tip a bfloat16 value by a 256th."""
    for name, plain in record["plain"].items():
        moved, apart = (np.linalg.norm(plain - other[name]) for other in (record["start"], record["end"]))
        allowed = (0.05 if "bfloat16" in program.model else 1e-3) * moved
        if "sparse" in program.model and name == "embedding.weight":
            # SGD adds a sparse gradient's repeated rows one by one, and rounds the weight after each.
            allowed += 4 * np.finfo(np.float32).eps * np.linalg.norm(plain)
        assert apart <= allowed, f"{name} is {apart:.3g} from the plain program's, which moved by {moved:.3g}"


def _is_bfloat16(program, name):
    return "bfloat16" in program.model and name.startswith("typed.0.")


def _follows_the_rule(program, records):
    """Except in a bfloat16 layer, whose weights do not show all that a rank holds."""
    by_step = list(zip(*(record["history"] for record in records)))
    for name, start in records[0]["start"].items():
        if not _is_bfloat16(program, name):
            seen = [
                [[own[key][name] for own in ranks] for key in ("stepped", "weights", "shared")] for ranks in by_step
            ]
            assert_follows(Rule(program.spec, start), [(a, b, shared[0]) for a, b, shared in seen], name)


def _loses_no_update(program, records):
    for name, start in records[0]["start"].items():
        made = np.zeros_like(start)
        for record in records:
            before = [start, *(entry["weights"][name] for entry in record["history"])]
            made += sum(entry["stepped"][name] - old for entry, old in zip(record["history"], before)) / program.ranks
        end = records[0]["end"][name]
        # A bfloat16 weight is rounded once, when it takes the settled value.
        allowed = (2**-8 if _is_bfloat16(program, name) else 0) * np.abs(end) + 2e-6 * np.abs(end).max()
        assert (np.abs(start + made - end) <= allowed).all(), (
            f"{np.abs(start + made - end).max():.3g} of {name} is lost"
        )


def _held(program, records, name, shape):
    held = np.zeros(shape)
    for rank, record in enumerate(records):
        state = {
            path: {key.replace("_orig_mod.", ""): each.numpy() for key, each in kept.items()}
            for path, kept in record["state"].items()
        }
        held += state["memory.residuals"].get(name, 0) / program.ranks
        owned = slice(held.size * rank // program.ranks, held.size * (rank + 1) // program.ranks)
        held.ravel()[owned] += state["communicator.slice_residuals"].get(name, 0)
    return held / _EFSIGNSGD_RATE if program.spec.startswith("efsignsgd") else held


def _loses_nothing(program, records):
    for name, weight in records[0]["end"].items():
        computed, applied, size = np.zeros_like(weight), np.zeros_like(weight), 0.0
        for step, entry in enumerate(_longest(records)):
            result = entry["result"].get(name, 0)
            if not np.isfinite(result).all():
                computed, applied = np.zeros_like(weight), np.zeros_like(weight)
                continue
            own = [each["history"][step]["computed"].get(name, 0) for each in records if step < len(each["history"])]
            computed += sum(own) / program.divisor(step)
            applied += result
            size += sum(map(np.linalg.norm, [*own, result]))
        lost = np.linalg.norm(computed - applied - _held(program, records, name, weight.shape))
        allowed = (2**-7 if _is_bfloat16(program, name) else 1e-5) * size
        assert lost <= allowed, f"{lost:.3g} of {name}'s gradient of {np.linalg.norm(computed):.3g} is lost"
