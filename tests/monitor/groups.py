"""Groups from their rollouts' outcomes."""

from rlvr.types import NOT_APPLICABLE, Completion, Group, Problem, Prompt, Rollout, Verdict

TIDY = Verdict(1.0, "boxed:wrong", success=False)  # paid in full for its format, and not solved
CHEAP = Verdict(0.5, "correct", success=True)  # solved, and charged a penalty


def group(*outcomes, truncated=False):
    """An outcome is a reward, a verdict, or None where no reward applied."""

    def verdict(outcome):
        if isinstance(outcome, int | float):
            return Verdict(outcome, "correct" if outcome >= 1 else "wrong")
        return outcome or NOT_APPLICABLE

    completion = Completion((5, 0), (0.0, 0.0), (0.0, 0.0), truncated)
    rollouts = tuple(Rollout(completion, "", verdict(outcome)) for outcome in outcomes)
    return Group(Prompt(Problem("", None, {}, "test"), (3,)), rollouts)
