site_name: gym-hardexplore
docs_dir: ../docs
site_dir: ../build/site
strict: true
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_style: sphinx
            docstring_options: { warnings: false }
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_"]
hooks: [mkdocs_hooks.py]
markdown_extensions: ["l2m4m:LaTeX2MathMLExtension"]  # formulas as MathML, which needs no script
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn
