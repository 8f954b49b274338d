# Ahmadian et al. 2024, "Back to Basics": each rollout's baseline is the mean reward of its siblings.
name: rloo
baseline: leave_one_out
advantage_scale: none
