site_name: ed_jax
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: "*.py\n__pycache__/"
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
            filters: ["!^_"]
            docstring_options: {warn_unknown_params: true, warn_missing_types: false}

nav:
  - index.md
  - Decide: [compare.md, results.md, method.md, performance.md]
  - The library: [api.md, reading.md, variants.md, recipes.md, reference.md]
  - The trainer: [running.md, configs.md, keys.md, your_own.md, using.md, predictors.md, studies.md]
  - Data and tasks: [data.md, tables.md, fine_tuning.md, rl.md]
  - development.md
  - CHANGELOG.md
