"""The records, indices and codes that the kernels share with the Python code."""

import numpy as np

NONE = -1
NODE = np.dtype(
    [
        *[(name, np.int32) for name in ("parent", "action", "child", "sibling", "visits", "kept_visits", "untried")],
        *[(name, np.int16) for name in ("is_chance", "is_proven")],
        *[(name, np.float64) for name in ("untried_prior", "reward", "discount", "estimate", "value", "proof")],
    ]
)
"""`kept_visits` counts the visits before the first simulation. A root's `action` counts its legal actions."""
CANDIDATE = np.dtype(
    [(name, np.int32) for name in ("action", "node", "visits")]
    + [(name, np.float64) for name in ("prior", "q", "exploit", "explore", "score")],
    align=True,
)
# Indices into `settings`. From PRIOR_WEIGHTS on, it holds PUCT's prior weight for each visit count.
IS_GUMBEL, CONSIDERED, SALT, SIMULATIONS, ACTION_COUNT, OUTCOME_COUNT, SOLVE, WIN_THRESHOLD = range(8)
BINS, LOW, SPACING, TRANSFORM, PRIOR_WEIGHTS = range(8, 13)
# Error codes, which `outputs.make_output_error` turns into exceptions.
OK, BAD_REWARD, BAD_DISCOUNT, BAD_VALUE, BAD_LOGITS, NO_ACTION, NO_OUTCOME, ILLEGAL_CHILD = range(8)
# Flags for the outputs. With STATIC, the copies that are scheduled repeat in every simulation.
BINNED_REWARD, BINNED_VALUE, MASKED, HAS_CHANCE, STATIC = 1, 2, 4, 8, 16
