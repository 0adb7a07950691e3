site_name: ed_jax
theme: readthedocs
hooks: [docs/hooks.py]
extra_css: [tables.css]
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
  - Measure a model: [measure.md, reading.md]
  - Add the penalty: [penalty.md, recipes.md]
  - Fine-tune: [finetune.md]
  - Find out whether it helps: [compare.md]
  - Change the method: [variants.md, your_own.md]
  - Rerun the paper: [paper.md, studies.md]
  - Run at scale: [running.md]
  - Reference: [method.md, api.md, keys.md, runs.md, data.md, results.md, performance.md, development.md, CHANGELOG.md]
