site_name: rlvr
site_description: Reinforcement learning from verifiable rewards for small language models
use_directory_urls: false  # so that the built site also opens from a folder

nav:
  - Home: index.md
  - Start:
      - A first run: tutorial.md
      - Moving from TRL or verl: trl.md
  - Bring your own:
      - Rewards: rewards.md
      - Data and prompts: data.md
      - Built-in tasks: tasks.md
      - Models, LoRA and small cards: models.md
      - Tools and environments: tools.md
  - Make it learn:
      - Teaching a skill: skill.md
      - When a run does not learn: signal.md
      - Supervised fine-tuning: sft.md
      - The reward lab: lab.md
  - Study:
      - A whole study: study.md
      - Evaluating and comparing: evaluation.md
  - Reference:
      - API reference: api.md
      - Configuration: configuration.md
      - Losses: losses.md
      - Metrics and trackers: metrics.md
      - Runs and checkpoints: runs.md
      - The boxed answer: boxed.md
      - On one GPU or several: gpu.md
      - Performance: performance.md
      - Limits: limits.md
      - The public interface: interface.md
      - Changelog: changelog.md
  - Architecture: architecture.md

not_in_nav: /repository/
hooks: [scripts/site_hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ''}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [unpack_typeddict]
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            docstring_section_style: list
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
