"""Create a ready dashboard for rlvr's runs in a Weights & Biases project.

Needs `pip install '.[dashboard]'` and `wandb login`.
"""

import argparse
import sys
from typing import Any

from rlvr.errors import first_line
from rlvr.monitor.trackers.charts import TABLE, chart_name

# Section, then panel, then its keys in metrics.jsonl or, after eval/, in evals.jsonl.
PANELS = {
    "Learning": {
        "Held-out accuracy, with its 95% interval": ["eval/accuracy", "eval/accuracy_low", "eval/accuracy_high"],
        "Training reward": ["reward_mean"],
        "Boxed answers": ["boxed_rate", "eval/boxed_rate"],
    },
    "What the reward measured": {
        "Reward, independent measures and exploit share": [
            "reward_mean",
            "success_rate",
            "eval/accuracy",
            "exploit_share",
        ],
    },
    "Signal": {
        "Groups: only mixed ones have a gradient": ["mixed_groups", "all_wrong_groups", "all_right_groups"],
        "Gradient norm, before clipping": ["gradient_norm"],
        "Policy loss": ["policy_loss"],
        "Clipped share and KL": ["clip_share", "kl"],
    },
    "Responses": {
        "Length in tokens": ["length_mean"],
        "Truncated": ["truncated_share"],
        "Entropy": ["entropy"],
    },
    "Health and speed": {
        "Engine against trainer": ["logprob_gap"],
        "Tokens a second": ["tokens_per_second"],
        "Seconds a step": ["sample_seconds", "env_seconds", "reward_seconds", "update_seconds"],
        "Peak memory in GiB": ["peak_memory_gib"],
    },
}


def build(entity: str, project: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    sections = {
        name: [panels.LinePlot(title=title, x="step", y=[*map(chart_name, keys)]) for title, keys in plots.items()]
        for name, plots in PANELS.items()
    }
    # These have the user's own names.
    sections["What the reward measured"] += [
        panels.LinePlot(
            title=f"Reward and its {kind}", x="step", metric_regex=f"^({chart_name('reward_mean')}|{kind}/.*)$"
        )
        for kind in ("monitors", "components")
    ]
    sections["Sample rollouts"] = [panels.WeavePanelSummaryTable(table_name=TABLE)]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="rlvr",
        settings=workspaces.WorkspaceSettings(x_axis="step"),
        sections=[workspaces.Section(name=name, panels=own, is_open=True) for name, own in sections.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity", help="your W&B user or team")
    parser.add_argument("project", nargs="?", default="rlvr", help="wandb.project of the runs (default: rlvr)")
    options = parser.parse_args()
    try:
        import wandb

        dashboard = build(options.entity, options.project)
        if not wandb.login(prompt=False, verify=False):
            sys.exit("error: W&B has no API key, or is set to offline. Run `wandb login`, and unset WANDB_MODE.")
        print(dashboard.save().url)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is not installed. In the checkout, run: pip install '.[dashboard]'")
    except Exception as error:
        sys.exit(f"error: W&B did not save the dashboard: {first_line(error)}. Check the entity and the project.")


if __name__ == "__main__":
    main()
