site_name: tshard
site_description: A sharded tensor for PyTorch that gives the same answer as one device
site_dir: build/site
use_directory_urls: false  # So that the pages also open from the disk.

# No web fonts, and no `repo_url`: each would make the reader's browser call another host.
theme:
  name: material
  font: false
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - search.highlight

# Under `--strict` each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

exclude_docs: |
  /hooks.py
  __pycache__/

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search:
      # Also split at dots, underscores and brackets, so that "shard" finds `tshard.shard_module`.
      separator: '[\s\-._,:=()\[\]"/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source, and import neither it nor torch.
            docstring_style: google
            docstring_section_style: list
            members: false  # Each class names its public ones.
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - start/install.md
      - start/quickstart.md
      - Tutorial: start/tutorial.md
      - start/migrating.md
  - Guides:
      - guides/index.md
      - guides/data-parallel.md
      - guides/tensor-parallel.md
      - guides/context-parallel.md
      - guides/expert-parallel.md
      - guides/fused-loss.md
      - guides/spatial-parallel.md
      - guides/pipelines.md
      - guides/combining.md
      - guides/trainers.md
      - guides/checkpoints.md
      - guides/compile.md
      - guides/planning.md
      - guides/debugging.md
      - guides/testing.md
      - guides/custom-ops.md
  - Concepts:
      - concepts/layouts.md
      - concepts/semantics.md
      - concepts/costs.md
      - concepts/glossary.md
  - Reference:
      - API:
          - Overview: reference/api/index.md
          - reference/api/tensors.md
          - reference/api/models.md
          - reference/api/checkpoints.md
          - reference/api/tools.md
          - reference/api/rules.md
          - reference/api/propagation.md
          - reference/api/dtensor.md
          - reference/api/fsdp.md
      - reference/commands.md
      - reference/environment.md
      - reference/formats.md
      - reference/patches.md
      - reference/hardware.md
      - reference/benchmarks.md
      - reference/changelog.md
  - Contributing:
      - Sending a change: contributing/index.md
      - contributing/architecture.md
      - contributing/state.md
      - contributing/kernels.md
      - contributing/style.md
      - contributing/tests.md
