site_name: gym-hardexplore
docs_dir: ../docs
site_dir: ../build/site
strict: true
theme: readthedocs
hooks: [mkdocs_hooks.py]
markdown_extensions: ["l2m4m:LaTeX2MathMLExtension"]  # formulas as MathML, which needs no script
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn
