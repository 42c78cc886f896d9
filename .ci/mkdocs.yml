site_name: gym-hardexplore
docs_dir: ../docs
site_dir: ../build/site
strict: true
theme: readthedocs
nav:
  - index.md
  - Tutorials: [tutorials/first-agent.md, tutorials/own-task.md, tutorials/own-grid.md, tutorials/own-bonus.md]
  - How to: [how-to/grids.md, how-to/actions.md, how-to/masks.md, how-to/goals.md, how-to/memory.md, how-to/not-learning.md]
  - Reference:
      - Environments:
          [environments/chain.md, environments/maze.md, environments/deep-sea.md, environments/swing-up.md, environments/key-door.md, environments/bandits.md, environments/oracle.md]
      - agents.md
      - bonuses.md
      - command-line.md
      - experiments.md
      - papers.md
      - sb3.md
      - wrapper.md
      - play.md
      - watch.md
      - api.md
      - limits.md
  - Results: [results.md, field.md, ablation.md, speed.md, theory.md, sources.md]
  - Project: [contributing.md, credits.md]
plugins:
  - search
hooks: [mkdocs_hooks.py]
markdown_extensions: ["l2m4m:LaTeX2MathMLExtension"]  # formulas as MathML, which needs no script
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn
